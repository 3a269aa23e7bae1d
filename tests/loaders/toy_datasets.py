"""Datasets in a module of their own, which a spawned worker can import."""

import os
import random

import numpy as np
import torch
from torch.utils.data import get_worker_info


class Augmented:
    """Draws from all three global generators, and notes the rows that this process reads."""

    def __init__(self, rows=23):
        self.lengths, self.read = [1 + row * 7 % 5 for row in range(rows)], []

    def __len__(self):
        return len(self.lengths)

    def __getitem__(self, row):
        self.read.append(row)
        noise = torch.tensor([torch.rand(()), np.random.normal(), random.random()])
        return {"ids": [row + 1] * self.lengths[row], "row": row, "noise": noise}


class Broken:
    def __init__(self, error):
        self.error = error

    def __len__(self):
        return 4

    def __getitem__(self, row):
        if row == 2:
            raise self.error("row 2 is unreadable")
        return row


def with_process(samples):
    return os.getpid(), samples


def shorten_rows(worker):
    dataset = get_worker_info().dataset
    dataset.lengths = [1] * len(dataset)


class Dying:
    """Ends the worker that reads row 3, for as long as the file `flag` exists."""

    def __init__(self, flag):
        self.flag = flag

    def __len__(self):
        return 6

    def __getitem__(self, row):
        if row == 3 and self.flag.exists():
            os._exit(1)
        return row


class Unreadable:
    def __init__(self, how):
        self.how = how

    def __len__(self):
        return 200

    def __getitem__(self, row):
        if row == 177 and self.how == "raises":
            raise OSError("cannot be decoded")
        return None if row == 177 else {"x": [1] * (1 + row % 5)}


class NeedsSetUp:
    """It can be read only where `set_up` has run."""

    ready = False

    def __len__(self):
        return 200

    def __getitem__(self, row):
        assert self.ready, "a row was read outside a worker, or before worker_init_fn"
        return {"ids": [1] * (1 + row % 7), "labels": [1] * (1 + row % 7), "row": row, "note": None}


def set_up(worker):
    get_worker_info().dataset.ready = True


class OpensOnFirstRead:
    """As datasets over HDF5 and LMDB do. Processes that share the handle move each other's offset."""

    def __init__(self, path):
        self.path, self.file = path, None

    def __len__(self):
        return 400

    def __getitem__(self, row):
        self.file = self.file or self.path.open("rb", buffering=0)
        self.file.seek(row * 512)
        return {"ids": np.frombuffer(self.file.read(512), np.int64)[: 1 + row % 64].copy()}
