"""Which loader serves which split. A loader is kept until its data or options change."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from batchloom._checks import OptionError
from batchloom.loaders.base import Loader, builds_samplers
from batchloom.sampling.strategies import StandardBatches, Strategy


def is_own_instance(sampler: Any) -> bool:
    return not (sampler is None or isinstance(sampler, Strategy) or builds_samplers(sampler))


def sampler_for(split: str, sampler: Any, batch_size: int | None, training: Callable[[], Loader]) -> Any:
    if sampler is None:
        if batch_size is None:
            raise ValueError("Nothing says how to batch. Give batch_size, or a sampler such as LengthBuckets(32).")
        return StandardBatches(batch_size)
    if isinstance(sampler, Strategy):
        sampler = sampler if batch_size is None else sampler.replace(batch_size=batch_size)
        return sampler.replace(drop_last=False) if sampler.drop_last and split != "train" else sampler
    if builds_samplers(sampler):
        if batch_size is not None:
            raise ValueError("batch_size cannot apply to samplers that a function builds. Set it in the function.")
        return sampler
    if split == "train":
        return sampler
    if batch_size is None:
        batch_size = int(np.median(training().sampler._drained[1].sizes))
    return StandardBatches(batch_size)


def check_each_row_once(loader: Loader) -> None:
    counts = np.bincount(loader.sampler.plan(0).order, minlength=len(loader.dataset))
    if (counts != 1).any():
        raise ValueError(
            f"Evaluation needs each row once, but the batch sampler drops {(counts == 0).sum()} and repeats "
            f"{(counts > 1).sum()} of {len(counts)}. To drop or weigh rows in training only, give a sampler instance."
        )


def keys_for(keys: Any, split: str, name: str | None) -> Any:
    if keys is None:
        return None
    if not isinstance(keys, Mapping):
        raise TypeError(f"keys is a {type(keys).__name__}. Give them by split name, as in keys={{'train': lengths}}.")
    given = keys.get(split)
    if name is None or given is None:
        return given
    if not isinstance(given, Mapping):
        raise TypeError(
            f"{split} has several data sets. Give keys by name, as in keys={{{split!r}: {{{name!r}: ...}}}}."
        )
    return given.get(name)


class _Kept(NamedTuple):
    rows: tuple[Any, ...]  # what the keys depend on
    options: tuple[Any, ...]
    loader: Loader


class LoaderCache:
    def __init__(self) -> None:
        self._kept: dict[str, _Kept] = {}

    def get(self, where: str, rows: tuple[Any, ...], options: tuple[Any, ...], make: Callable[[Any], Loader]) -> Loader:
        """Return the kept loader, or else `make(keys)`. The keys are those found before, so rows are scanned once."""
        kept = self._kept.get(where)
        same_rows = kept is not None and _same(kept.rows, rows)
        if kept is not None and same_rows and _same(kept.options, options):
            return kept.loader
        if kept is not None:
            kept.loader._release()
        try:
            loader = make(kept.loader._plan_keys if kept is not None and same_rows else None)
        except (ValueError, TypeError) as error:
            if type(error) in (ValueError, TypeError, OptionError):
                error.args = (f"{where}: {error}",)
            raise
        self._kept[where] = _Kept(rows, options, loader)
        return loader

    def last(self, where: str) -> Loader | None:
        return self._kept[where].loader if where in self._kept else None

    def release(self) -> None:
        for kept in self._kept.values():
            kept.loader._release()


def _same(first: tuple[Any, ...], second: tuple[Any, ...]) -> bool:
    return all(
        old is new or (isinstance(old, int | str) and isinstance(new, int | str) and old == new)
        for old, new in zip(first, second, strict=True)
    )
