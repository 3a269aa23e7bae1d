"""Everything that batchloom reads from, or changes in, Lightning's internals."""

from collections.abc import Mapping
from typing import Any

import torch.distributed
from lightning import Trainer
from lightning.pytorch.trainer.states import TrainerFn, TrainerStatus

from batchloom.loaders.base import Loader, Place


def is_running(trainer: Trainer | None) -> bool:
    return trainer is not None and trainer.state.status == TrainerStatus.RUNNING


def is_fitting(trainer: Trainer | None) -> bool:
    return trainer is not None and is_running(trainer) and trainer.state.fn == TrainerFn.FITTING


def is_overfitting(trainer: Any) -> bool:
    return is_running(trainer) and bool(trainer.overfit_batches)


def rank_and_world_size(trainer: Trainer | None) -> tuple[int, int]:
    distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    if trainer is None:
        return (torch.distributed.get_rank(), torch.distributed.get_world_size()) if distributed else (0, 1)
    # Ranks that hold parts of one model count once here. After ddp_spawn, the parent process is on its own.
    shares = trainer.distributed_sampler_kwargs if distributed or is_running(trainer) else None
    return (shares["rank"], shares["num_replicas"]) if shares else (0, 1)


def plan_epoch(trainer: Any) -> int:
    return 0 if trainer.overfit_batches else trainer.fit_loop.epoch_progress.current.processed


def saved_place(trainer: Any, batches: int) -> Place | None:
    """Return where a checkpoint taken now stands, or None if the Trainer has had no part in that."""
    epochs, steps = trainer.fit_loop.epoch_progress.current, trainer.fit_loop.epoch_loop.batch_progress.current
    if not epochs.started:
        return (0, 0) if is_fitting(trainer) else None
    # A stop in mid-epoch closes the epoch as if it were whole.
    stopped = trainer.should_stop or 0 <= trainer.max_steps <= trainer.global_step
    whole = steps.processed >= trainer.num_training_batches or (epochs.processed == epochs.started and not stopped)
    return 0 if trainer.overfit_batches else epochs.started - 1, batches if whole else min(steps.processed, batches)


class FitDriver:
    """Tells the training loader its place while a Trainer fits. Only the fit loop's own pass skips batches."""

    def __init__(self, datamodule: Any) -> None:
        self._datamodule = datamodule
        self._logged_steps: int | None = None
        self._own_pass: tuple[int, int] | None = None
        self._prepared = False

    @property
    def active(self) -> bool:
        return is_fitting(self._datamodule.trainer)

    def begin_pass(self) -> Place:
        trainer = self._datamodule.trainer
        loop, fetcher = trainer.fit_loop.epoch_loop, trainer.fit_loop._data_fetcher
        # Lightning's `next` is running one of these if, and only if, the pass is the fit loop's.
        passes = getattr(getattr(getattr(fetcher, "iterator", None), "_iterator", None), "iterators", ())
        this_pass = id(fetcher), trainer.current_epoch
        if not any(getattr(each, "gi_running", False) for each in passes) or this_pass == self._own_pass:
            return plan_epoch(trainer), 0  # a callback looks, or a CombinedLoader cycles
        self._own_pass = this_pass
        if trainer.fit_loop.restarted_mid_epoch and not self._prepared:
            raise ValueError(
                f"Cannot resume within an epoch: the checkpoint holds no place for {type(self._datamodule).__name__}. "
                "Lightning stores it under the DataModule's class name, so use the class that wrote it (with "
                "super().state_dict() in any override), or a checkpoint from on_train_epoch_end."
            )
        if self._logged_steps is not None:
            loop._batches_that_stepped, self._logged_steps = self._logged_steps, None
        return plan_epoch(trainer), 2**63 if loop.batch_progress.is_last_batch else fetcher.fetched

    def prepare_resume(self, state: Mapping[str, Any], loader: Loader) -> None:
        """Put the loop counters of the checkpoint being loaded into a form from which Lightning goes on exactly.

        Left alone, it would miscount the epochs after one's last batch, skip a validation that was due, and lose an
        epoch's order after a stop at `max_steps`.
        """
        trainer, self._prepared, self._own_pass = self._datamodule.trainer, True, None
        loop = trainer._checkpoint_connector._loaded_checkpoint.get("loops", {}).get("fit_loop")
        if loop is None or not loop["epoch_progress"]["total"]["started"]:
            return
        epochs, steps = loop["epoch_progress"], loop["epoch_loop.batch_progress"]
        whole, closed = state["done"] >= state["batches"], epochs["total"]["processed"] == epochs["total"]["started"]
        in_batch_end = steps["total"]["completed"] < steps["total"]["processed"]
        uncounted = not closed and steps["current"]["ready"] == steps["current"]["processed"] > 0
        self._logged_steps = loop["epoch_loop.state_dict"]["_batches_that_stepped"] + uncounted
        for counts in (steps["total"], steps["current"]):
            _set_all(counts, counts["processed"])

        # After the last batch, Lightning leaves out the epoch's end, whose hooks would find no batch's output.
        # Under manual optimisation they must run all the same: schedulers step there.
        over = whole and (closed or (in_batch_end and trainer.lightning_module.automatic_optimization))
        for counts in epochs.values():
            counts["processed"] = counts["completed"] = counts["started"] - (not over)
        steps["is_last_batch"] = whole and not over
        if over:
            _set_all(steps["current"], 0)
            return
        if steps["current"]["processed"] == state["batches"]:
            _set_all(steps["current"], len(loader))

        validation = loop["epoch_loop.val_loop.batch_progress"]
        _set_all(validation["total"], 0)
        if in_batch_end or validation["current"]["completed"] < validation["current"]["ready"]:
            # Lightning runs a validation that is due only if it looks interrupted.
            _set_all(validation["current"], 0)
            validation["total"].update(ready=1, started=1)
            validation["is_last_batch"] = False

    def finish(self) -> None:
        self._logged_steps = self._own_pass = None
        self._prepared = False


def _set_all(counts: dict[str, int], value: int) -> None:
    counts.update(dict.fromkeys(counts, value))


class SameEveryPass:
    """Drives an evaluation loader."""

    active = True

    def begin_pass(self) -> Place:
        return 0, 0


class WithoutDataset:
    """A loader as `overfit_batches` needs it: Lightning would rebuild one that shows a `dataset` and a `sampler`."""

    def __init__(self, loader: Loader) -> None:
        self._loader = loader
        self.state_dict, self.load_state_dict = loader.state_dict, loader.load_state_dict

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Any:
        return iter(self._loader)
