"""The DataModules: over columns, over datasets, and over a source."""

import warnings
from collections.abc import Callable, Sized
from multiprocessing.context import BaseContext
from typing import Any, Literal

from lightning.pytorch.utilities.model_helpers import is_overridden

from batchloom._checks import OptionError, flag, integer
from batchloom._devices import has_streams
from batchloom.collate.group import CollateLike
from batchloom.datamodules import trainer_state
from batchloom.datamodules.base import KeysBySplit, PlannedDataModule, TransformBySplit
from batchloom.datamodules.splits import Splits, parts_of
from batchloom.loaders.base import SamplerLike, Streamed
from batchloom.loaders.dataset import DatasetLoader
from batchloom.loaders.fingerprint import quick_hash
from batchloom.loaders.state import check_version
from batchloom.loaders.tensor import Columns, TensorLoader
from batchloom.sampling.keys import PerRow, balanced_weights
from batchloom.sources.base import SPLITS, Source
from batchloom.sources.targets import with_wide_targets


class TensorDataModule(PlannedDataModule):
    """Batches of tensors, arrays and `Ragged` columns in any containers, of tables and frames, or of `Shards`.

    Args:
        train: The columns to train on.
        val: The same for validation, or several in `Splits`.
        test: The same for testing.
        predict: The same for prediction.
        batch_size: The rows of a batch on each rank. Alone it means `StandardBatches`; else it replaces the strategy's.
        sampler: A strategy, a batch sampler for training, or a function that builds one from each split.
        collate: A collate, or a function of a list of samples. By default `Pad()`, and `Pack()` under `Packing`.
        transform: A function of each whole batch, or such functions by split name. It runs seeded for that batch.
        seed: By default the one given to Lightning's `seed_everything`, else 0.
        keys: Ready-made keys by split name, such as `{"train": lengths}`.
        weights: One number a training row. Rows are then drawn in proportion to them.
        replacement: With False, each row comes as often as its weight says, rounded up or down.
        shuffle: Whether each training epoch has another order.
        eval_batch_size: Like `batch_size`, for validation, testing and prediction.
        eval_sampler: Serves those splits in the place of `sampler`. It must give each row once.
        eval_collate: Serves those splits in the place of `collate`.
        pin_memory: Whether to pin each batch, so that its copy to a GPU does not block.
        on_device: Whether to keep the columns on the Trainer's device, and gather there.
        prefetch: How many batches a thread makes ahead. For a GPU with streams it also pins and copies them.

    >>> import torch
    >>> [batch.tolist() for batch in TensorDataModule(val=torch.arange(3), batch_size=2).val_dataloader()]
    [[0, 1], [2]]
    """

    loader_class = TensorLoader

    def __init__(
        self,
        train: Columns | None = None,
        val: Columns | Splits | None = None,
        test: Columns | Splits | None = None,
        predict: Columns | Splits | None = None,
        *,
        batch_size: int | None = None,
        sampler: SamplerLike | None = None,
        collate: CollateLike | None = None,
        transform: TransformBySplit | None = None,
        seed: int | None = None,
        keys: KeysBySplit | None = None,
        weights: PerRow | None = None,
        replacement: bool = True,
        shuffle: bool = True,
        eval_batch_size: int | None = None,
        eval_sampler: SamplerLike | None = None,
        eval_collate: CollateLike | None = None,
        pin_memory: bool = False,
        on_device: bool = False,
        prefetch: int = 0,
    ) -> None:
        self.pin_memory, self.on_device = flag("pin_memory", pin_memory), flag("on_device", on_device)
        self.prefetch = integer("prefetch", prefetch, 0)
        if pin_memory and on_device:
            raise ValueError("With on_device, no batch is copied from the host. Turn pin_memory off.")
        splits = dict(zip(SPLITS, (train, val, test, predict), strict=True))
        if on_device and any(
            isinstance(part, Streamed) for each in splits.values() for part in parts_of(each).values()
        ):
            raise OptionError(
                "Shards are never all in memory, so on_device cannot hold them. Give prefetch=2 instead.",
                "on_device",
            )
        super().__init__(
            splits,
            batch_size=batch_size,
            sampler=sampler,
            collate=collate,
            transform=transform,
            seed=seed,
            keys=keys,
            weights=weights,
            replacement=replacement,
            shuffle=shuffle,
            eval_batch_size=eval_batch_size,
            eval_sampler=eval_sampler,
            eval_collate=eval_collate,
        )

    def loader_options(self) -> dict[str, Any]:
        options = {"pin_memory": self.pin_memory, "device": None, "prefetch": self.prefetch}
        if self.trainer is None or not trainer_state.is_running(self.trainer):
            return options
        device = self.trainer.strategy.root_device
        if self.on_device:
            return options | {"device": str(device)}
        if self.prefetch and has_streams(device):
            return options | {"pin_memory": True, "device": None if self._needs_host_batches() else str(device)}
        return options

    def _needs_host_batches(self) -> bool:
        """Whether a user's code expects each batch before its copy to the device."""
        assert self.trainer is not None
        hooks, model = ("on_before_batch_transfer", "transfer_batch_to_device"), self.trainer.lightning_module
        own = any(getattr(type(self), hook) is not getattr(TensorDataModule, hook) for hook in hooks)
        return own or self.transform is not None or any(is_overridden(hook, model) for hook in hooks)


class DatasetDataModule(PlannedDataModule):
    """Batches of map-style datasets.

    Args:
        train: The dataset to train on.
        val: The same for validation, or several in `Splits`.
        test: The same for testing.
        predict: The same for prediction.
        batch_size: The rows of a batch on each rank. Alone it means `StandardBatches`; else it replaces the strategy's.
        sampler: A strategy, a batch sampler for training, or a function that builds one from each split.
        collate: A collate, or a function of a list of samples. By default `Pad()`, and `Pack()` under `Packing`.
        transform: A function of each whole batch, or such functions by split name. It runs seeded for that batch.
        seed: By default the one given to Lightning's `seed_everything`, else 0.
        keys: Ready-made keys by split name, such as `{"train": lengths}`.
        weights: One number a training row. Rows are then drawn in proportion to them.
        replacement: With False, each row comes as often as its weight says, rounded up or down.
        shuffle: Whether each training epoch has another order.
        eval_batch_size: Like `batch_size`, for validation, testing and prediction.
        eval_sampler: Serves those splits in the place of `sampler`. It must give each row once.
        eval_collate: Serves those splits in the place of `collate`.
        pin_memory: Whether to pin each batch, so that its copy to a GPU does not block.
        num_workers: How many processes read batches. With 0, this one does.
        persistent_workers: Whether workers live on between epochs.
        prefetch_factor: How many batches each worker reads ahead.
        multiprocessing_context: How workers start, such as "spawn".
        worker_init_fn: Is called in each worker, with its number.
        timeout: How many seconds to wait for a worker's batch, or for 64 rows of a scan. 0 means no limit.
    """

    loader_class = DatasetLoader

    def __init__(
        self,
        train: Sized | None = None,
        val: Sized | Splits | None = None,
        test: Sized | Splits | None = None,
        predict: Sized | Splits | None = None,
        *,
        batch_size: int | None = None,
        sampler: SamplerLike | None = None,
        collate: CollateLike | None = None,
        transform: TransformBySplit | None = None,
        seed: int | None = None,
        keys: KeysBySplit | None = None,
        weights: PerRow | None = None,
        replacement: bool = True,
        shuffle: bool = True,
        eval_batch_size: int | None = None,
        eval_sampler: SamplerLike | None = None,
        eval_collate: CollateLike | None = None,
        pin_memory: bool = False,
        num_workers: int = 0,
        persistent_workers: bool = False,
        prefetch_factor: int | None = None,
        multiprocessing_context: BaseContext | str | None = None,
        worker_init_fn: Callable[[int], None] | None = None,
        timeout: float = 0,
    ) -> None:
        self.pin_memory = flag("pin_memory", pin_memory)
        self.num_workers, self.persistent_workers = num_workers, persistent_workers
        self.prefetch_factor, self.multiprocessing_context = prefetch_factor, multiprocessing_context
        self.worker_init_fn, self.timeout = worker_init_fn, timeout
        splits = dict(zip(SPLITS, (train, val, test, predict), strict=True))
        super().__init__(
            splits,
            batch_size=batch_size,
            sampler=sampler,
            collate=collate,
            transform=transform,
            seed=seed,
            keys=keys,
            weights=weights,
            replacement=replacement,
            shuffle=shuffle,
            eval_batch_size=eval_batch_size,
            eval_sampler=eval_sampler,
            eval_collate=eval_collate,
        )

    def loader_options(self) -> dict[str, Any]:
        return {
            "pin_memory": self.pin_memory,
            "num_workers": self.num_workers,
            "persistent_workers": self.persistent_workers,
            "prefetch_factor": self.prefetch_factor,
            "multiprocessing_context": self.multiprocessing_context,
            "worker_init_fn": self.worker_init_fn,
            "timeout": self.timeout,
        }


class SourceDataModule(TensorDataModule):
    """Batches of the splits that a source reads. Its fitted preprocessing goes into each checkpoint.

    Args:
        source: Gives the columns of each split. It is read at once.
        batch_size: The rows of a batch on each rank. Alone it means `StandardBatches`; else it replaces the strategy's.
        sampler: A strategy, a batch sampler for training, or a function that builds one from each split.
        collate: A collate, or a function of a list of samples. By default `Pad()`, and `Pack()` under `Packing`.
        transform: A function of each whole batch, or such functions by split name. It runs seeded for that batch.
        seed: By default the one given to Lightning's `seed_everything`, else 0.
        keys: Ready-made keys by split name, such as `{"train": lengths}`.
        weights: One number a training row to draw it by, or "balanced" to draw each class equally often.
        replacement: With False, each row comes as often as its weight says, rounded up or down.
        shuffle: Whether each training epoch has another order.
        eval_batch_size: Like `batch_size`, for validation, testing and prediction.
        eval_sampler: Serves those splits in the place of `sampler`. It must give each row once.
        eval_collate: Serves those splits in the place of `collate`.
        pin_memory: Whether to pin each batch, so that its copy to a GPU does not block.
        on_device: Whether to keep the columns on the Trainer's device, and gather there.
        prefetch: How many batches a thread makes ahead. For a GPU with streams it also pins and copies them.
    """

    def __init__(
        self,
        source: Source,
        *,
        batch_size: int | None = None,
        sampler: SamplerLike | None = None,
        collate: CollateLike | None = None,
        transform: TransformBySplit | None = None,
        seed: int | None = None,
        keys: KeysBySplit | None = None,
        weights: PerRow | Literal["balanced"] | None = None,
        replacement: bool = True,
        shuffle: bool = True,
        eval_batch_size: int | None = None,
        eval_sampler: SamplerLike | None = None,
        eval_collate: CollateLike | None = None,
        pin_memory: bool = False,
        on_device: bool = False,
        prefetch: int = 0,
    ) -> None:
        if not callable(getattr(source, "splits", None)):
            raise TypeError(f"source is {source!r:.60}. Give a source, such as TableSource(path=...).")
        self.source = source
        splits, self._widens = with_wide_targets(source.splits()), True
        self._balanced = isinstance(weights, str) and "train" in splits
        if isinstance(weights, str) and weights != "balanced":
            raise ValueError(f'weights is {weights!r}. Give "balanced", or one number for each training row.')
        super().__init__(
            **splits,
            batch_size=batch_size,
            sampler=sampler,
            collate=collate,
            transform=transform,
            seed=seed,
            keys=keys,
            weights=balanced_weights(source.classes()) if self._balanced else weights,
            replacement=replacement,
            shuffle=shuffle,
            eval_batch_size=eval_batch_size,
            eval_sampler=eval_sampler,
            eval_collate=eval_collate,
            pin_memory=pin_memory,
            on_device=on_device,
            prefetch=prefetch,
        )

    def state_dict(self) -> dict[str, Any]:
        own = {"source": self.source.state_dict(), "training_rows": self._training_rows(), "wide_targets": self._widens}
        return {**super().state_dict(), **own}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        check_version(state_dict)
        refitted = "source" in state_dict and state_dict["source"] != self.source.state_dict()
        if refitted:
            self.source.load_state_dict(state_dict["source"])
        # An earlier release served narrow targets as they were, and its state holds their dtype and hash.
        widens = state_dict.get("wide_targets", "source" not in state_dict)
        if refitted or widens != self._widens:
            splits, self._widens = self.source.splits(), widens
            vars(self).update(with_wide_targets(splits) if widens else splits)
            if self._balanced:
                self.weights = balanced_weights(self.source.classes())
        super().load_state_dict(state_dict)
        trained_on = state_dict.get("training_rows")
        now = self._training_rows(trained_on)
        with_files = getattr(self.source, "splits_with_files", ())
        cut = any(getattr(self, split) is not None for split in ("val", "test") if split not in with_files)
        if trained_on and now and trained_on != now and cut:
            warnings.warn(
                "The training rows are not those of the checkpoint. A changed file is split afresh, so the model may "
                "have trained on rows that now validate or test it. Give those splits files of their own.",
                stacklevel=2,
            )

    def _training_rows(self, like: str | None = None) -> str | None:
        return None if self.train is None else quick_hash(self.training_loader().dataset, like)
