"""Train a small sentence encoder with in-batch negatives, under random batches and under `ClassBatches`.

Run: python examples/embeddings.py FOLDER. The folder has Banking77's train.csv and test.csv, with text and category.
"""

import argparse
import csv
import re
from pathlib import Path

import lightning
import numpy as np
import torch
import transformers
from torch.nn import functional

import batchloom as bl

PAD, UNKNOWN = 0, 1


def read(path: Path) -> tuple[list[list[str]], np.ndarray]:
    with path.open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    return [re.findall(r"\w+|\S", row["text"].lower()) for row in rows], np.array([row["category"] for row in rows])


def load(folder: Path) -> tuple[dict, dict, int]:
    """Return both splits as columns, and the size of the vocabulary."""
    splits = read(folder / "train.csv"), read(folder / "test.csv")
    words = sorted({word for text in splits[0][0] for word in text})
    ids = {word: number for number, word in enumerate(words, UNKNOWN + 1)}

    def columns(texts: list[list[str]], intents: np.ndarray) -> dict:
        rows = [[ids.get(word, UNKNOWN) for word in text] or [UNKNOWN] for text in texts]
        return {"text": bl.Ragged.from_sequences(rows), "intent": intents}

    return columns(*splits[0]), columns(*splits[1]), len(ids) + UNKNOWN + 1


def pairs(train: dict, seed: int) -> dict:
    """Give each question another of its intent. Every other positive of a batch will count as a negative."""
    rng, partners = np.random.default_rng(seed), np.empty(len(train["intent"]), int)
    for intent in np.unique(train["intent"]):
        rows = rng.permutation(np.flatnonzero(train["intent"] == intent))
        partners[rows] = np.roll(rows, 1)
    return {"anchor": train["text"], "positive": bl.take_rows(train["text"], partners), "intent": train["intent"]}


class Encoder(lightning.LightningModule):
    def __init__(self, vocabulary: int) -> None:
        super().__init__()
        sizes = {"hidden_size": 96, "intermediate_size": 192, "num_hidden_layers": 2, "num_attention_heads": 2}
        unused = dict.fromkeys(["bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"])
        config = transformers.ModernBertConfig(vocab_size=vocabulary, pad_token_id=PAD, **sizes, **unused)
        # Batches by class mix all lengths, so most of their positions are padding. Folding skips those.
        self.network = bl.fold_padding(transformers.ModernBertModel(config))
        self.anchors = self.misled = 0

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        mask = ids != PAD
        states = self.network(input_ids=ids, attention_mask=mask).last_hidden_state
        return functional.normalize((states * mask[..., None]).sum(1))

    def training_step(self, batch: dict, batch_idx: int) -> torch.Tensor:
        intents = list(batch["intent"])
        self.anchors += len(intents)
        self.misled += sum(intents.count(intent) > 1 for intent in intents)
        scores = 20 * self(batch["anchor"]) @ self(batch["positive"]).T
        return functional.cross_entropy(scores, torch.arange(len(scores), device=self.device))

    def predict_step(self, batch: dict, batch_idx: int, dataloader_idx: int = 0) -> torch.Tensor:
        return self(batch["text"])

    def configure_optimizers(self) -> dict:
        optimizer, steps = torch.optim.AdamW(self.parameters(), 2e-3), self.trainer.estimated_stepping_batches
        schedule = transformers.get_linear_schedule_with_warmup(optimizer, steps // 10, steps)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


def run(train: dict, test: dict, vocabulary: int, sampler: bl.Strategy, seed: int, epochs: int) -> tuple[float, float]:
    """Return the retrieval accuracy, and the share of anchors that met a negative of their own intent.

    A test question is retrieved rightly if the nearest training question has its intent.
    """
    lightning.seed_everything(seed, verbose=False)
    data = bl.TensorDataModule(
        pairs(train, seed),
        predict=bl.Splits(train=train, test=test),
        sampler=sampler,
        eval_sampler=bl.LengthBuckets(256),
    )
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    model, trainer = Encoder(vocabulary), lightning.Trainer(max_epochs=epochs, devices=1, **quiet)
    trainer.fit(model, data)
    vectors = data.in_order(trainer.predict(model, data))
    nearest = (vectors["test"] @ vectors["train"].T).argmax(1).numpy()
    return (train["intent"][nearest] == test["intent"]).mean(), model.misled / model.anchors


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args(arguments)
    loaded = load(options.folder)
    for sampler in (bl.StandardBatches(options.batch_size), bl.ClassBatches(options.batch_size, key="intent")):
        results = [run(*loaded, sampler, seed, options.epochs) for seed in range(options.seeds)]
        accuracies, misled = np.transpose(results)
        each = ", ".join(f"{accuracy:.3f}" for accuracy in accuracies)
        print(f"{type(sampler).__name__}: accuracy {accuracies.mean():.3f} ({each}), misled {misled.mean():.0%}")


if __name__ == "__main__":
    main()
