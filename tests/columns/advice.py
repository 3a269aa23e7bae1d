"""A mistake, the message that it brings, and each cure that this names."""

import warnings

import pytest
import torch

import batchloom as bl


def plain(value):
    if isinstance(value, dict):
        return {name: plain(each) for name, each in value.items()}
    if isinstance(value, tuple | list):
        return [plain(each) for each in value]
    return value.tolist() if hasattr(value, "tolist") else value


def first(data, collate=None, sampler=None):
    """The first batch of columns or, if the data is a list, of samples."""
    loader = bl.DatasetLoader if isinstance(data, list | torch.utils.data.Dataset) else bl.TensorLoader
    return next(iter(loader(data, sampler or bl.StandardBatches(8), collate=collate)))


def follow(mistake, message, want, *cures):
    """The mistake brings an error or a warning, and each cure gives what the user wanted without one."""
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        with pytest.raises((ValueError, TypeError, UserWarning), match=message):
            mistake()
        assert cures
        for cure in cures:
            assert plain(cure()) == want


def cases(*rows):
    """Parametrize by rows of (message, mistake, wanted result, cures...)."""
    return pytest.mark.parametrize("case", [(row[1], row[0], *row[2:]) for row in rows], ids=[row[0] for row in rows])
