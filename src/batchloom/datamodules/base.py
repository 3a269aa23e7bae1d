"""What every DataModule of the family does."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from lightning import LightningDataModule
from lightning.pytorch.callbacks import BatchSizeFinder
from lightning.pytorch.utilities.model_helpers import is_overridden

from batchloom._checks import integer, optional_integer
from batchloom.datamodules import ordering, trainer_state
from batchloom.datamodules.ranks import check_ranks_agree
from batchloom.datamodules.splits import Splits, parts_of
from batchloom.datamodules.supply import (
    LoaderCache,
    check_each_row_once,
    is_own_instance,
    keys_for,
    sampler_for,
)
from batchloom.datamodules.weighting import LossWeights
from batchloom.loaders.base import STATE_VERSION, Loader, check_version
from batchloom.loaders.transfer import to_device
from batchloom.sampling.randomness import resolve_seed
from batchloom.sampling.strategies import Strategy
from batchloom.sources.base import SPLITS

_STAGES = {"fit": ("train", "val"), "validate": ("val",), "test": ("test",), "predict": ("predict",)}


class PlannedDataModule(LightningDataModule):
    _loader_class: Any

    def __init__(
        self,
        splits: Mapping[str, Any],
        *,
        batch_size: int | None,
        sampler: Any,
        collate: Any,
        seed: int | None,
        keys: Any,
        weights: Any,
    ) -> None:
        super().__init__()
        self.train, self.val, self.test, self.predict = (splits.get(split) for split in SPLITS)
        self.sampler, self.collate, self.keys, self.weights = sampler, collate, keys, weights
        self.batch_size = batch_size
        self.seed = optional_integer("seed", seed, 0)
        self._cache = LoaderCache()
        self._driver = trainer_state.FitDriver(self)
        self._loss_weights: LossWeights | None = None
        self._loaded_place: Mapping[str, Any] | None = None
        self._check_options()
        for split in self._given():
            self._loaders(split)

    def __str__(self) -> str:
        # Lightning's own fails on loaders that are not DataLoaders.
        sizes = (
            f"{_where(split, name)}: {len(loader.dataset):,} rows in {len(loader):,} batches"
            for split in self._given()
            for name, loader in self._loaders(split).items()
        )
        return f"{type(self).__name__}({'; '.join(sizes)})"

    @property
    def batch_size(self) -> int | None:
        """Rows per batch on each rank. Setting it, as the Tuner does, replaces the strategy's row cap."""
        return self._batch_size or (self.sampler.batch_size if isinstance(self.sampler, Strategy) else None)

    @batch_size.setter
    def batch_size(self, value: int | None) -> None:
        self._batch_size = optional_integer("batch_size", value)

    def setup(self, stage: str) -> None:
        """Check the splits of a stage. A subclass may set `self.train` and the others first, and then call this."""
        splits = _STAGES.get(stage, ())
        if splits:
            self._require(splits[0])
        self._check_options()
        loaders = {
            _where(split, name): loader
            for split in splits
            if split in self._given()
            for name, loader in self._loaders(split).items()
        }
        if self.trainer is None or not trainer_state.is_running(self.trainer):
            return
        if self.trainer.world_size > 1 and torch.distributed.is_initialized():
            check_ranks_agree(loaders)
        searching = any(isinstance(each, BatchSizeFinder) for each in getattr(self.trainer, "callbacks", ()))
        if searching and (self.batch_size is None or is_own_instance(self.sampler)):
            raise ValueError(
                "The batch-size search has no batch_size to scale. Give a strategy a row cap with batch_size=; "
                "a batch sampler of your own cannot be scaled."
            )

    def teardown(self, stage: str) -> None:
        self._cache.release()
        if stage == "fit" and (loader := self._cache.last("train")) is not None:
            self._driver.finish()
            # Lightning has set the epoch, and a plain loop after it would get that one for ever.
            loader.sampler._epoch += loader.sampler._epoch_is_set
            loader.sampler._epoch_is_set = False

    def on_exception(self, exception: BaseException) -> None:
        self.teardown("fit")  # which Lightning leaves out after an error or Ctrl-C

    def train_dataloader(self) -> Any:
        loader = self._training_loader()
        place, self._loaded_place = self._loaded_place, None
        if place is not None:
            loader.load_state_dict(place)
        return self._handed_out("train")

    @property
    def val_dataloader(self) -> Any:
        # Lightning skips validation, and looks at the model's hook, only if this method is not overridden.
        return super().val_dataloader if self.val is None and self._given() else self._val_dataloader

    def _val_dataloader(self) -> Any:
        return self._handed_out("val")

    def test_dataloader(self) -> Any:
        return self._handed_out("test")

    def predict_dataloader(self) -> Any:
        return self._handed_out("predict")

    @property
    def transfer_batch_to_device(self) -> Any:
        # Overriding this here would switch off the model's own hook.
        model = None if self.trainer is None else self.trainer.lightning_module
        return super().transfer_batch_to_device if is_overridden("transfer_batch_to_device", model) else self._transfer

    def _transfer(self, batch: Any, device: torch.device, dataloader_idx: int = 0) -> Any:
        return to_device(batch, torch.device(device))

    def loss_weight(self, batch_idx: int, by: Any = "rows") -> float:
        """Return the factor for this training batch's mean loss that gives the gradient of one merged batch.

        The merged batch spans all ranks and accumulation steps. `by` is what the loss is a mean over: "rows",
        "tokens" (each row's key), or one count for each training row. No rank waits for another.
        """
        loader = (self._cache.last("train") if self._driver.active else None) or self._training_loader()
        trainer = self.trainer
        if self._loss_weights is None or not self._loss_weights.serves(loader, by):
            self._loss_weights = LossWeights(loader, by)
        step = integer("batch_idx", batch_idx, 0)
        if trainer is None or not trainer_state.is_running(trainer):
            return self._loss_weights.weight(loader._current_place()[0], step, len(loader), 1)
        if not trainer.training:
            raise ValueError("loss_weight is for training steps. To evaluate exactly, use a torchmetrics object.")
        steps = int(min(trainer.num_training_batches, len(loader)))
        return self._loss_weights.weight(
            trainer_state.plan_epoch(trainer), step, steps, trainer.accumulate_grad_batches
        )

    def in_order(self, predictions: Any) -> Any:
        """Join what `trainer.predict` returned into one entry per row, in the data's order. Call it on every rank.

        Tensors are concatenated inside their containers. Lists, and tensors whose width differs between batches, give
        a list of rows. For `Splits`, the result is a dict by name.
        """
        loaders = self._loaders("predict")
        if None in loaders:
            return ordering.in_order(predictions, loaders[None])
        each = [predictions] if len(loaders) == 1 else predictions
        if not isinstance(each, list | tuple) or len(each) != len(loaders):
            raise ValueError(f"predict has {len(loaders)} data sets. Give in_order all that trainer.predict returned.")
        return {name: ordering.in_order(part, loaders[name]) for name, part in zip(loaders, each, strict=True)}

    def state_dict(self) -> dict[str, Any]:
        """Return the place in training and a record of the plan, as a few plain values."""
        state: dict[str, Any] = {"version": STATE_VERSION}
        if (loader := self._cache.last("train")) is not None:
            place = None if self.trainer is None else trainer_state.saved_place(self.trainer, len(loader))
            state["train"] = self._loaded_place or (loader.state_dict() if place is None else loader._state(*place))
        return state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        check_version(state_dict)
        if (place := state_dict.get("train")) is None:
            return
        if self._driver.active:
            loader = self._training_loader()
            loader._check_state(place)
            self._driver.prepare_resume(place, loader)
        elif not trainer_state.is_running(self.trainer):
            self._loaded_place = place  # checked when training is asked for: evaluation may use other data

    def _loader_options(self) -> dict[str, Any]:
        """Return the options that only this kind of loader has."""
        raise NotImplementedError

    def _given(self) -> list[str]:
        return [split for split in SPLITS if getattr(self, split) is not None]

    def _require(self, split: str) -> None:
        if getattr(self, split) is None:
            raise ValueError(f"This {type(self).__name__} has no {split} split. Give it data for {split!r}.")

    def _check_options(self) -> None:
        """Refuse options that could take no effect."""
        sampler_for("train", self.sampler, self._batch_size, self._training_loader)
        keys_for(self.keys, "train", None)
        if not (given := self._given()):
            return
        if isinstance(self.train, Splits):
            raise TypeError("train is a Splits, but training takes one data set. Join them.")
        for split, keys in (self.keys or {}).items():
            if split not in given:
                raise ValueError(f"keys names {split!r}, but the splits are {given}.")
            names = list(parts_of(getattr(self, split)))
            if isinstance(keys, Mapping) and not set(keys) <= set(names):
                raise ValueError(f"keys[{split!r}] names {list(keys)}, but {split} is {getattr(self, split)!r:.60}.")
        if self.train is None and (self.weights is not None or is_own_instance(self.sampler)):
            option = "A batch sampler instance serves" if self.weights is None else "weights serve"
            raise ValueError(f"{option} training only, but there is no train split. Add one, or leave the option out.")
        if given == ["train"] and is_own_instance(self.sampler) and self._batch_size is not None:
            self._training_loader()  # what is no batch sampler at all gets its own message
            raise ValueError("Beside a batch sampler instance, batch_size serves evaluation only. Leave it out.")

    def _training_loader(self) -> Loader:
        return self._loaders("train")[None]

    def _handed_out(self, split: str) -> Any:
        loaders: dict[Any, Any] = self._loaders(split)
        if trainer_state.is_overfitting(self.trainer):
            loaders = {name: trainer_state.WithoutDataset(loader) for name, loader in loaders.items()}
        return loaders.get(None, loaders)

    def _loaders(self, split: str) -> dict[str | None, Loader]:
        self._require(split)
        rank, world_size = trainer_state.rank_and_world_size(self.trainer)
        options = {
            "seed": resolve_seed(self.seed),
            "collate": self.collate,
            "weights": self.weights if split == "train" else None,
            "rank": rank,
            "world_size": world_size,
            **self._loader_options(),
        }
        loaders = {}
        for name, data in parts_of(getattr(self, split)).items():
            keys = keys_for(self.keys, split, name)
            loader = loaders[name] = self._cache.get(
                _where(split, name),
                (data, keys, self.sampler),
                (self._batch_size, *options.values()),
                partial(self._make_loader, split, data, keys, options),
            )
            loader._driver = self._driver if split == "train" else trainer_state.SameEveryPass()
        return loaders

    def _make_loader(self, split: str, data: Any, keys: Any, options: dict[str, Any], found_keys: Any) -> Loader:
        sampler = sampler_for(split, self.sampler, self._batch_size, self._training_loader)
        loader: Loader = self._loader_class(
            data,
            sampler,
            shuffle=split == "train" and isinstance(sampler, Strategy),  # a user's own sampler keeps its order
            training=split == "train",
            keys=found_keys if keys is None else keys,
            **options,
        )
        if split != "train" and not isinstance(sampler, Strategy):
            check_each_row_once(loader)
        return loader


def _where(split: str, name: str | None) -> str:
    return split if name is None else f"{split} {name!r}"
