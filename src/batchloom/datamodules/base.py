"""What every DataModule of the family does."""

import warnings
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from lightning import LightningDataModule
from lightning.pytorch.callbacks import BatchSizeFinder
from lightning.pytorch.utilities.model_helpers import is_overridden

from batchloom import hosts
from batchloom._checks import flag, optional_integer
from batchloom.collate.group import CollateLike
from batchloom.datamodules import trainer_state
from batchloom.datamodules.fit_driver import FitDriver
from batchloom.datamodules.splits import (
    LoaderCache,
    Look,
    Order,
    Splits,
    check_each_row_once,
    check_ranks_agree,
    evaluation_sampler,
    is_own_instance,
    keys_for,
    parts_of,
    training_sampler,
    transform_for,
    warn_of_lone_rows,
)
from batchloom.loaders.base import Loader, SamplerLike, Streamed, Transform
from batchloom.loaders.state import STATE_VERSION, check_version, state_at
from batchloom.loaders.transfer import to_device
from batchloom.loaders.weighting import Across, By
from batchloom.sampling.cursor import Cursor
from batchloom.sampling.keys import PerRow
from batchloom.sampling.planner import Planner
from batchloom.sampling.randomness import resolve_seed
from batchloom.sampling.strategy import Setting, Strategy
from batchloom.sources.base import SPLITS

KeysBySplit = Mapping[str, PerRow | Mapping[str, PerRow]]
TransformBySplit = Transform | Mapping[str, Transform | None]

_STAGES = {"fit": ("train", "val"), "validate": ("val",), "test": ("test",), "predict": ("predict",)}


class PlannedDataModule(LightningDataModule):
    loader_class: Any

    def __init__(
        self,
        splits: Mapping[str, Any],
        *,
        batch_size: int | None,
        sampler: SamplerLike | None,
        collate: CollateLike | None,
        transform: TransformBySplit | None,
        seed: int | None,
        keys: KeysBySplit | None,
        weights: PerRow | None,
        replacement: bool,
        shuffle: bool,
        eval_batch_size: int | None,
        eval_sampler: SamplerLike | None,
        eval_collate: CollateLike | None,
    ) -> None:
        super().__init__()
        self.train, self.val, self.test, self.predict = (splits.get(split) for split in SPLITS)
        self.sampler, self.collate, self.keys, self.weights = sampler, collate, keys, weights
        self.batch_size, self.replacement = batch_size, flag("replacement", replacement)
        self.seed, self.transform = optional_integer("seed", seed, 0), transform
        self.shuffle, self.eval_batch_size = (
            flag("shuffle", shuffle),
            optional_integer("eval_batch_size", eval_batch_size),
        )
        self.eval_sampler, self.eval_collate = eval_sampler, eval_collate
        self._cache = LoaderCache()
        self._driver = FitDriver(self, partial(self._cache.last, "train"))
        self._loaded_place: Mapping[str, Any] | None = None
        self._lent = False  # whether a loop of the user's own has taken the training loader
        self._told: Cursor | None = None  # that loader's, if it has got the loaded place
        self._check_options()
        for split in self._given():
            self._loaders(split)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "trainer" and trainer_state.is_of_other_package(value):
            raise TypeError(trainer_state.OTHER_PACKAGE)
        super().__setattr__(name, value)

    def __str__(self) -> str:
        # Lightning's own fails on loaders that are not DataLoaders.
        if trainer_state.is_of_other_package(hosts.trainer()):  # it has taken this for a loader, and is saying so
            return f"a {type(self).__name__}. {trainer_state.OTHER_PACKAGE}"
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
            for name, loader in self._loaders(split, "quickly").items()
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
            loader.sampler.cursor.unpin()  # or a plain loop would get the Trainer's last epoch for ever

    def on_exception(self, exception: BaseException) -> None:
        self.teardown("fit")  # which Lightning leaves out after an error or Ctrl-C

    def train_dataloader(self) -> Any:
        handed_out, loader = self._handed_out("train"), self.training_loader()
        place, self._loaded_place = self._waiting_place(), None
        self._lent = not trainer_state.is_running(self.trainer)
        if place is not None:
            loader.load_state_dict(place)
        if self.trainer is not None and self._driver.active:
            warn_of_lone_rows(loader, self.trainer.lightning_module)
            if self.trainer.ckpt_path is not None:
                self._driver.watch()
        return handed_out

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

    def loss_weight(self, batch_idx: int, by: By = "rows", *, across: Across = "step") -> float:
        """Return the factor for this training batch's mean loss under which unequal batches give unbiased gradients.

        It reads the plan, so no rank waits for another.

        Args:
            batch_idx: As `training_step` got it.
            by: What the loss is a mean over: "rows", "tokens" (each row's length), "labels" (the positions of the
                field `labels` that are really predicted, so not -100), or one count for each training row.
            across: With "epoch", every row of the epoch weighs the same: sums are divided by the mean optimizer step.
                With "step", the gradient is that of this step's batches merged, over all ranks and accumulation.
        """
        loader, trainer = self.training_loader(), self.trainer
        if trainer is None or not trainer_state.is_running(trainer):
            return loader.loss_weight(batch_idx, by, across=across)
        if not trainer.training:
            raise ValueError("loss_weight is for training steps. To evaluate exactly, use a torchmetrics object.")
        return loader.weigh(batch_idx, by, across, trainer.accumulate_grad_batches, trainer.num_training_batches)

    def in_order(self, predictions: Any) -> Any:
        """Join what `trainer.predict` returned into one entry per row, in the data's order. Call it on every rank.

        Tensors are concatenated inside their containers. Lists, and tensors whose width differs between batches, give
        a list of rows. For `Splits`, the result is a dict by name.
        """
        loaders = self._loaders("predict")
        if None in loaders:
            return loaders[None].in_order(predictions)
        each = [predictions] if len(loaders) == 1 else predictions
        if not isinstance(each, list | tuple) or len(each) != len(loaders):
            raise ValueError(f"predict has {len(loaders)} data sets. Give in_order all that trainer.predict returned.")
        return {name: loaders[name].in_order(part) for name, part in zip(loaders, each, strict=True)}

    def state_dict(self) -> dict[str, Any]:
        """Return the place in training and a record of the plan, as a few plain values."""
        state: dict[str, Any] = {"version": STATE_VERSION}
        if (loader := self._cache.last("train")) is None:
            return state
        if (place := self._waiting_place()) is not None:
            return state | {"train": place}
        if (saved := self._driver.saved_place()) is None:
            return state | {"train": loader.state_dict()}
        return state | {"train": state_at(loader.subject, saved[0]), "epoch_over": saved[1]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        check_version(state_dict)
        if (place := state_dict if "epoch" in state_dict else state_dict.get("train")) is None:  # or a loader's
            return
        if self._driver.active:
            self._loaders("train")
            self._driver.prepare_resume(place, state_dict.get("epoch_over"))
        elif not trainer_state.is_running(self.trainer):
            # It is refused only when training is asked for: evaluation may use other data.
            self._loaded_place, self._told = place, None
            if self._lent and (loader := self._cache.last("train")) is not None:
                try:
                    loader.load_state_dict(place)
                    self._told = loader.sampler.cursor
                except ValueError as error:
                    warnings.warn(f"The loader that train_dataloader() gave stays where it was. {error}", stacklevel=2)

    def _waiting_place(self) -> Mapping[str, Any] | None:
        """Return the place that was loaded, unless a loop has gone on from it."""
        return None if self._told is not None and self._told.loaded is None else self._loaded_place

    def loader_options(self) -> dict[str, Any]:
        """Return the options that only this kind of loader has."""
        raise NotImplementedError

    def training_loader(self) -> Loader:
        """Return the loader that training uses, bare, whatever `train_dataloader` wraps it in."""
        in_use = self._cache.last("train") if self._driver.active else None
        return self._loaders("train")[None] if in_use is None else in_use

    def _given(self) -> list[str]:
        return [split for split in SPLITS if getattr(self, split) is not None]

    def _require(self, split: str) -> None:
        if getattr(self, split) is None:
            raise ValueError(f"This {type(self).__name__} has no {split} split. Give it data for {split!r}.")

    def _check_options(self) -> None:
        """Refuse options that could take no effect."""
        if self.train is not None or (self.eval_sampler is None and self.eval_batch_size is None):
            training_sampler(self.sampler, self._batch_size)
        keys_for(self.keys, "train", None)
        transform_for(self.transform, "train")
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
            self.training_loader()  # what is no batch sampler at all gets its own message
            raise ValueError("Beside a batch sampler instance, batch_size serves evaluation only. Leave it out.")

    def _handed_out(self, split: str) -> Any:
        loaders: dict[Any, Any] = self._loaders(
            split, "anew" if trainer_state.is_reloading(self.trainer) else "quickly"
        )
        for loader in loaders.values():
            len(loader)  # scans any shards
            if split == "predict":
                trainer_state.show_rows_to_writers(loader)
        if trainer_state.is_overfitting(self.trainer):
            loaders = {name: trainer_state.WithoutDataset(loader) for name, loader in loaders.items()}
        return loaders.get(None, loaders)

    def _loaders(self, split: str, look: Look = "not") -> dict[str | None, Loader]:
        self._require(split)
        rank, world_size = trainer_state.rank_and_world_size(self.trainer)
        training = split == "train"
        sampler = self.sampler if training or self.eval_sampler is None else self.eval_sampler
        plans = sampler is None or isinstance(sampler, Strategy)  # a user's own sampler keeps its order
        options = {
            "shuffle": training and self.shuffle and plans,
            "training": training,
            "seed": resolve_seed(self.seed),
            "collate": self.collate if training or self.eval_collate is None else self.eval_collate,
            "transform": transform_for(self.transform, split),
            "weights": self.weights if training else None,
            "replacement": self.replacement,
            "rank": rank,
            "world_size": world_size,
            **self.loader_options(),
        }
        sizes = self._batch_size, None if training else self.eval_batch_size, self._accumulation()
        loaders = {}
        for name, data in parts_of(getattr(self, split)).items():
            order = Order(data, keys_for(self.keys, split, name), sampler, sizes, options)
            loader = self._cache.get(_where(split, name), order, partial(self._make_loader, split, order), look)
            loader.sampler.cursor.driver = self._driver if training else trainer_state.SameEveryPass()
            loaders[name] = loader
        return loaders

    def _accumulation(self) -> int | None:
        """Return the Trainer's accumulation, if the strategy plans by it. Only in training must the two agree."""
        if self.trainer is None or not isinstance(self.sampler, Strategy) or "accumulate" not in self.sampler.sizes:
            return None
        return self.trainer.accumulate_grad_batches if self._driver.active or not self.sampler.accumulate else None

    def _training_planner(self) -> Planner | None:
        return None if self.train is None else self.training_loader().sampler.planner

    def _make_loader(self, split: str, order: Order, keys: Any) -> Loader:
        (batch_size, eval_size, accumulation), sampler = order.sizes, self.sampler
        if accumulation is not None and isinstance(sampler, Strategy):
            sampler = sampler.bind(Setting(accumulate=accumulation))
        if split == "train":
            sampler = training_sampler(sampler, batch_size)
        else:
            sampler = evaluation_sampler(sampler, batch_size, self.eval_sampler, eval_size, self._training_planner)
        # Shards are scanned once the ranks can share that work.
        later = {"scan": False} if isinstance(order.data, Streamed) and "device" in order.options else {}
        loader: Loader = self.loader_class(order.data, sampler, keys=keys, **order.options, **later)
        planner = loader.sampler.planner
        if split != "train" and (planner.varies or planner.strategy.runs_user_code):
            check_each_row_once(loader)
        return loader


def _where(split: str, name: str | None) -> str:
    return split if name is None else f"{split} {name!r}"
