"""`SeedEachStep`: dropout that repeats after a restart."""

from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer

from batchloom._checks import optional_integer
from batchloom.datamodules.trainer_state import rank_and_world_size
from batchloom.sampling.randomness import Stream, derive_seed, resolve_seed, seed_globals


class SeedEachStep(Callback):
    """Seed torch, numpy and Python before each training step, from the seed, epoch, batch number and rank.

    Lightning saves no random state, so without this a resumed run draws other dropout masks.

    Args:
        seed: By default the one given to Lightning's `seed_everything`, else 0.
    """

    def __init__(self, seed: int | None = None) -> None:
        self.seed = optional_integer("seed", seed, 0)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        # Ranks that hold parts of one model share a batch, and must drop the same units of it.
        rank, _ = rank_and_world_size(trainer)
        seed = derive_seed(Stream.STEP, resolve_seed(self.seed), trainer.current_epoch, batch_idx, rank)
        seed_globals(seed, apart=True)
        # Not torch.manual_seed, which takes longer than a small step while a backend is not yet started.
        if (device := trainer.strategy.root_device).type != "cpu":
            torch.get_device_module(device).manual_seed(seed)
