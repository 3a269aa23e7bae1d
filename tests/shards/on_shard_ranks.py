"""One part of an epoch over shards, under DDP. Run by test_shard_ranks.py."""

import json
import os
import signal
import sys
from pathlib import Path

import fsspec
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint
from shards.shard_files import WINDOW_MB, Watched
from training import Model, fit, trainer

import batchloom as bl


class Noting(Model):
    def on_train_batch_start(self, batch, batch_idx):
        if self.global_step == self.killed_at:
            self.trainer.strategy.barrier()  # so that the last checkpoint is whole
            os.kill(os.getpid(), signal.SIGKILL)
        with open(f"rows-{self.trainer.world_size}-{self.global_rank}", "a") as file:
            print(json.dumps(batch["row"].tolist()), file=file)


def new_data(folder):
    fsspec.register_implementation("watched", Watched, clobber=True)
    shards = bl.Shards(f"watched://{folder}", window_mb=WINDOW_MB)
    return bl.TensorDataModule(shards, predict=shards, sampler=bl.TokenBudget(96))


def scans_once(folder):
    data, before = new_data(folder), len(Watched.reads)
    len(data.train_dataloader())
    reads = [None] * dist.get_world_size()
    dist.all_gather_object(reads, Watched.reads[before:])
    assert sum(map(len, reads)) == len({read for each in reads for read in each}) == 60


if __name__ == "__main__":
    folder, ranks, steps, killed_at = sys.argv[1], *map(int, sys.argv[2:])
    model, last = Noting(), Path("last.ckpt")
    model.killed_at, options = killed_at, {"strategy": "ddp", "devices": ranks}
    if not last.exists():
        dist.init_process_group("gloo")
        scans_once(folder)
    saving = ModelCheckpoint(".", "last", every_n_train_steps=1, enable_version_counter=False)
    fit(
        data := new_data(folder), model, last if last.exists() else None, max_steps=steps, callbacks=[saving], **options
    )
    assert data.in_order(trainer(**options).predict(Model(), datamodule=data)).tolist() == list(range(600))
    dist.destroy_process_group()
    os._exit(0)  # or a thread of gloo may abort the process while Python finalizes
