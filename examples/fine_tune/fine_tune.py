"""Fine-tune a causal language model on your text, with folded batches. config.yaml lists the settings.

python fine_tune.py model_name=distilbert/distilgpt2 text=notes.txt
python fine_tune.py model_name=distilbert/distilgpt2 text=posts.jsonl column=body trainer.max_epochs=3
"""

from functools import partial
from pathlib import Path
from typing import Any

import datasets
import hydra
import lightning
import torch
import transformers
from hydra.utils import instantiate
from omegaconf import DictConfig
from torch import Tensor
from torchmetrics import MeanMetric

from batchloom import check_packing

READERS = {
    ".txt": partial(datasets.Dataset.from_text, encoding="utf-8-sig"),
    ".jsonl": datasets.Dataset.from_json,
    ".csv": partial(datasets.Dataset.from_csv, keep_default_na=False),
    ".parquet": datasets.Dataset.from_parquet,
}


def read(source: str) -> datasets.Dataset:
    path = Path(source).expanduser()
    if reader := READERS.get(path.suffix.lower()):
        return reader(str(path))
    if path.is_file():
        raise SystemExit(f"text={source} is of no known kind. Its name must end in one of {', '.join(READERS)}.")
    saved = (path / "state.json").exists() or (path / "dataset_dict.json").exists()
    dataset = datasets.load_from_disk(path) if saved else datasets.load_dataset(source)
    return dataset["train"] if isinstance(dataset, datasets.DatasetDict) else dataset


def tokenized(dataset: datasets.Dataset, column: str, tokenizer: Any, max_length: int) -> datasets.Dataset:
    if column not in dataset.column_names:
        raise SystemExit(f"The data has no column {column!r}. Set column to one of {dataset.column_names}.")

    def tokenize(texts: list[str | None]) -> dict[str, list[list[int]]]:
        texts = [text for text in texts if text and text.strip()]
        rows, end = tokenizer(texts, verbose=False)["input_ids"] if texts else [], [tokenizer.eos_token_id]
        return {"input_ids": [(ids if ids[-1:] == end else ids + end)[:max_length] for ids in rows]}

    return dataset.map(tokenize, batched=True, input_columns=column, remove_columns=dataset.column_names)


class FineTuning(lightning.LightningModule):
    def __init__(self, model: transformers.PreTrainedModel, lr: float) -> None:
        super().__init__()
        self.model, self.lr = model, lr
        self.token_loss = MeanMetric()

    def training_step(self, batch: dict[str, Any], batch_idx: int) -> Tensor:
        # The weight makes all tokens of a step count alike, over ranks and accumulated batches.
        return self.model(**batch).loss * self.trainer.datamodule.loss_weight(batch_idx, by="labels")

    def validation_step(self, batch: dict[str, Any], batch_idx: int) -> None:
        self.token_loss.update(self.model(**batch).loss, weight=(batch["labels"][:, 1:] != -100).sum())

    def on_validation_epoch_end(self) -> None:
        self.print(f"perplexity {self.token_loss.compute().exp():.2f} after {self.global_step} steps")
        self.token_loss.reset()

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.AdamW(self.parameters(), self.lr)
        steps = int(self.trainer.estimated_stepping_batches)
        schedule = transformers.get_linear_schedule_with_warmup(optimizer, steps // 10, steps)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


@hydra.main(config_path=".", config_name="config", version_base="1.3")
def main(config: DictConfig) -> None:
    lightning.seed_everything(config.seed)
    tokenizer = transformers.AutoTokenizer.from_pretrained(config.model_name)
    rows = tokenized(read(config.text), config.column, tokenizer, config.max_length)
    splits = rows.train_test_split(config.held_out, seed=config.seed)
    datamodule = instantiate(config.data, train=splits["train"], val=splits["test"])

    model = transformers.AutoModelForCausalLM.from_pretrained(config.model_name, dtype=torch.float32)
    if config.data.collate.fold:
        check_packing(model)
    module, trainer = FineTuning(model.train(), config.lr), instantiate(config.trainer)
    trainer.validate(module, datamodule=datamodule, verbose=False)
    trainer.fit(module, datamodule=datamodule)
    if trainer.is_global_zero:
        model.save_pretrained(config.output)
        tokenizer.save_pretrained(config.output)
        print(f"saved to {config.output}")


if __name__ == "__main__":
    main()
