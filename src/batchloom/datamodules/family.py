"""The DataModules: over columns, over datasets, and over a source."""

import warnings
from collections.abc import Callable
from typing import Any

from batchloom._checks import flag
from batchloom.datamodules import trainer_state
from batchloom.datamodules.base import PlannedDataModule
from batchloom.loaders.base import check_version
from batchloom.loaders.dataset import DatasetLoader
from batchloom.loaders.tensor import TensorLoader
from batchloom.sampling.keys import balanced_weights
from batchloom.sources.base import SPLITS, Source


class TensorDataModule(PlannedDataModule):
    """Batches of tensors, arrays and `Ragged` columns, in any containers.

    Give `batch_size`, a `sampler`, or both. `on_device` keeps the columns on the Trainer's device and gathers there.

    >>> import torch
    >>> [batch.tolist() for batch in TensorDataModule(val=torch.arange(3), batch_size=2).val_dataloader()]
    [[0, 1], [2]]
    """

    _loader_class = TensorLoader

    def __init__(
        self,
        train: Any = None,
        val: Any = None,
        test: Any = None,
        predict: Any = None,
        *,
        batch_size: int | None = None,
        sampler: Any = None,
        collate: Any = None,
        seed: int | None = None,
        keys: Any = None,
        weights: Any = None,
        pin_memory: bool = False,
        on_device: bool = False,
    ) -> None:
        self.pin_memory, self.on_device = flag("pin_memory", pin_memory), flag("on_device", on_device)
        if pin_memory and on_device:
            raise ValueError("With on_device, no batch is copied from the host. Turn pin_memory off.")
        splits = dict(zip(SPLITS, (train, val, test, predict), strict=True))
        super().__init__(
            splits, batch_size=batch_size, sampler=sampler, collate=collate, seed=seed, keys=keys, weights=weights
        )

    def _loader_options(self) -> dict[str, Any]:
        device = None
        if self.on_device and self.trainer is not None and trainer_state.is_running(self.trainer):
            device = str(self.trainer.strategy.root_device)
        return {"pin_memory": self.pin_memory, "device": device}


class DatasetDataModule(PlannedDataModule):
    """Batches of map-style datasets. The worker options are those of torch's DataLoader."""

    _loader_class = DatasetLoader

    def __init__(
        self,
        train: Any = None,
        val: Any = None,
        test: Any = None,
        predict: Any = None,
        *,
        batch_size: int | None = None,
        sampler: Any = None,
        collate: Any = None,
        seed: int | None = None,
        keys: Any = None,
        weights: Any = None,
        pin_memory: bool = False,
        num_workers: int = 0,
        persistent_workers: bool = False,
        prefetch_factor: int | None = None,
        multiprocessing_context: Any = None,
        worker_init_fn: Callable[[int], None] | None = None,
    ) -> None:
        self.pin_memory = flag("pin_memory", pin_memory)
        self.num_workers, self.persistent_workers = num_workers, persistent_workers
        self.prefetch_factor, self.multiprocessing_context = prefetch_factor, multiprocessing_context
        self.worker_init_fn = worker_init_fn
        splits = dict(zip(SPLITS, (train, val, test, predict), strict=True))
        super().__init__(
            splits, batch_size=batch_size, sampler=sampler, collate=collate, seed=seed, keys=keys, weights=weights
        )

    def _loader_options(self) -> dict[str, Any]:
        return {
            "pin_memory": self.pin_memory,
            "num_workers": self.num_workers,
            "persistent_workers": self.persistent_workers,
            "prefetch_factor": self.prefetch_factor,
            "multiprocessing_context": self.multiprocessing_context,
            "worker_init_fn": self.worker_init_fn,
        }


class SourceDataModule(TensorDataModule):
    """Batches of the splits that a source reads. Its fitted preprocessing goes into each checkpoint.

    `weights="balanced"` draws each class of the target equally often.
    """

    def __init__(
        self,
        source: Source,
        *,
        batch_size: int | None = None,
        sampler: Any = None,
        collate: Any = None,
        seed: int | None = None,
        keys: Any = None,
        weights: Any = None,
        pin_memory: bool = False,
        on_device: bool = False,
    ) -> None:
        if not callable(getattr(source, "splits", None)):
            raise TypeError(f"source is {source!r:.60}. Give a source, such as TableSource(path=...).")
        self.source = source
        splits = source.splits()
        self._balanced = isinstance(weights, str) and "train" in splits
        if isinstance(weights, str) and weights != "balanced":
            raise ValueError(f'weights is {weights!r}. Give "balanced", or one number for each training row.')
        super().__init__(
            **splits,
            batch_size=batch_size,
            sampler=sampler,
            collate=collate,
            seed=seed,
            keys=keys,
            weights=balanced_weights(source.classes()) if self._balanced else weights,
            pin_memory=pin_memory,
            on_device=on_device,
        )

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "source": self.source.state_dict(), "training_rows": self._training_rows()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        check_version(state_dict)
        if "source" in state_dict and state_dict["source"] != self.source.state_dict():
            self.source.load_state_dict(state_dict["source"])
            vars(self).update(self.source.splits())
            if self._balanced:
                self.weights = balanced_weights(self.source.classes())
        super().load_state_dict(state_dict)
        trained_on, now = state_dict.get("training_rows"), self._training_rows()
        if trained_on and now and trained_on != now and (self.val is not None or self.test is not None):
            warnings.warn(
                "The training rows are not those of the checkpoint. A changed file is split afresh, so the model may "
                "have trained on rows that now validate or test it. Give those splits files of their own.",
                stacklevel=2,
            )

    def _training_rows(self) -> str | None:
        return None if self.train is None else self._training_loader()._values
