"""Small data, a small model and a quiet Trainer, for the tests that fit."""

import random
import re
import warnings
from contextlib import contextmanager

import lightning
import numpy as np
import torch
from lightning.pytorch.callbacks import Checkpoint

import batchloom as bl

STRATEGIES = {
    "standard": bl.StandardBatches(4),
    "key_buckets": bl.KeyBuckets(4),
    "length_buckets": bl.LengthBuckets(4),
    "token_budget": bl.TokenBudget(16),
    "packing": bl.Packing(12),
}


def columns(rows=19, seed=0):
    """Each row carries its own number, so that a batch shows which rows it holds."""
    rng = np.random.default_rng(seed)
    tokens = [torch.from_numpy(rng.integers(1, 10, length)) for length in rng.integers(1, 6, rows)]
    features = torch.from_numpy(rng.normal(size=(rows, 3)).astype(np.float32))
    return {"tokens": bl.Ragged.from_sequences(tokens), "x": features, "y": features.sum(1), "row": torch.arange(rows)}


def samples(rows=19, seed=0):
    return list(bl.Rows(columns(rows, seed)))


class Augmented:
    """A dataset that draws from all three global generators, and lists the rows read in this process."""

    def __init__(self, rows=19):
        self.samples, self.read = samples(rows), []

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, row):
        self.read.append(row)
        sample = self.samples[row]
        return {**sample, "x": sample["x"] + torch.rand(3) + np.random.rand() + random.random()}


class OwnSampler:
    """Shuffles with Python's global generator, as home-made samplers do."""

    def __init__(self, dataset):
        self.rows = len(dataset)

    def __iter__(self):
        order = random.sample(range(self.rows), self.rows)
        return (order[start : start + 4] for start in range(0, self.rows, 4))


class Model(lightning.LightningModule):
    """Lists the rows of each step in `steps`, and the epoch hooks too in `events`."""

    def __init__(self, dropout=0.0, scheduler=None, estimate=False):
        super().__init__()
        self.linear, self.dropout = torch.nn.Linear(3, 1), torch.nn.Dropout(dropout)
        torch.nn.init.constant_(self.linear.weight, 0.1)
        torch.nn.init.zeros_(self.linear.bias)
        self.scheduler, self.estimate, self.lr = scheduler, estimate, 0.02
        self.steps, self.events, self.evaluated = [], [], []

    def forward(self, batch):
        return self.linear(self.dropout(batch["x"]))[:, 0]

    def training_step(self, batch, batch_idx):
        self.steps.append((self.current_epoch, batch_idx, batch["row"].tolist()))
        self.events.append(self.steps[-1])
        return (self(batch) - batch["y"]).square().mean()

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        if not self.trainer.sanity_checking:
            self.evaluated.append((dataloader_idx, batch["row"].tolist()))
            self.events.append(("validation", self.global_step, batch["row"].tolist()))

    test_step = validation_step

    def predict_step(self, batch, batch_idx, dataloader_idx=0):
        return batch["row"]

    def on_train_epoch_start(self):
        self.events.append(("start", self.current_epoch))

    def on_train_epoch_end(self):
        self.events.append(("end", self.current_epoch))

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), self.lr)
        if self.scheduler is None:
            return optimizer
        span = self.trainer.estimated_stepping_batches if self.estimate else 20
        scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.1, span)
        return [optimizer], [{"scheduler": scheduler, "interval": self.scheduler}]

    def weights(self):
        return torch.nn.utils.parameters_to_vector(self.parameters()).tolist()

    def events_after(self, path, count):
        """Return the events that a run resumed from `path` must have. An epoch's last step stands for its end."""
        rest = self.events[count:]
        if path.stem.endswith("step") and self.automatic_optimization:
            following = next((place for place, event in enumerate(rest) if event[0] != "validation"), None)
            if following is not None and rest[following][0] == "end":
                return rest[following + 1 :]
        return rest

    def epochs(self):
        """Return each epoch's batches."""
        found = {}
        for epoch, _, rows in self.steps:
            found.setdefault(epoch, []).append(rows)
        return list(found.values())


class SummedSteps(Model):
    """Weighs its loss, so that the parts of a step count as one batch."""

    def __init__(self):
        super().__init__()
        self.double()  # precision="64-true" does this only after a checkpoint's weights have been rounded to float32

    def training_step(self, batch, batch_idx):
        return super().training_step(batch, batch_idx) * self.trainer.datamodule.loss_weight(batch_idx)


def trainer(**options):
    quiet = {
        "logger": False,
        "enable_checkpointing": any(isinstance(each, Checkpoint) for each in options.get("callbacks", ())),
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    return lightning.Trainer(**{**quiet, "accelerator": "cpu", **options})


def fit(datamodule, model=None, ckpt_path=None, **options):
    model = Model() if model is None else model
    trainer(**options).fit(model, datamodule=datamodule, ckpt_path=ckpt_path)
    return model


def fit_global_batches(parts, path=None, **options):
    """Train in float64 on steps of 12 rows, which each rank takes in `parts` batches."""
    rows = columns(41)
    data = bl.TensorDataModule({**rows, "x": rows["x"].double()}, sampler=bl.GlobalBatches(12))
    return fit(data, SummedSteps(), path, max_epochs=2, accumulate_grad_batches=parts, precision="64-true", **options)


@contextmanager
def told(message):
    """Expect an error or a warning with that message."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        try:
            yield
            said = [each.message for each in caught]
        except (ValueError, TypeError, RuntimeError) as error:
            said = [error]
    assert any(re.search(message, str(each)) for each in said), said


def flat(batches):
    return [row for batch in batches for row in batch]


class SaveEverywhere(Checkpoint):
    """Saves after each optimizer step, validation and epoch. `saved` has each path, with the events before it."""

    def __init__(self, folder):
        self.folder, self.saved = folder, []

    def save(self, trainer, model, name):
        path = self.folder / f"{len(self.saved)}-{name}.ckpt"
        trainer.save_checkpoint(path)
        self.saved.append((path, len(model.events)))

    def on_train_batch_end(self, trainer, model, outputs, batch, batch_idx):
        if (batch_idx + 1) % trainer.accumulate_grad_batches == 0 or batch_idx + 1 == trainer.num_training_batches:
            self.save(trainer, model, "step")

    def on_validation_end(self, trainer, model):
        if not trainer.sanity_checking:
            self.save(trainer, model, "validation")

    def on_train_epoch_end(self, trainer, model):
        self.save(trainer, model, "epoch")
