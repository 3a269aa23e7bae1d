"""What batchloom reads of a Trainer. This module and `fit_driver` alone know Lightning's internals."""

from typing import Any

from lightning import Trainer
from lightning.pytorch.overrides.distributed import _IndexBatchSamplerWrapper
from lightning.pytorch.trainer.states import TrainerFn, TrainerStatus

from batchloom import hosts
from batchloom.loaders.base import Loader
from batchloom.sampling.cursor import Place

OTHER_PACKAGE = (
    "batchloom's DataModules need a Trainer of the package lightning, not of pytorch_lightning. Import Trainer, "
    "LightningModule and callbacks from lightning.pytorch, which has the same names."
)


def is_of_other_package(trainer: object) -> bool:
    return any(base.__module__.startswith("pytorch_lightning.") for base in type(trainer).__mro__)


def is_running(trainer: Trainer | None) -> bool:
    return trainer is not None and trainer.state.status == TrainerStatus.RUNNING


def is_fitting(trainer: Trainer | None) -> bool:
    return trainer is not None and is_running(trainer) and trainer.state.fn == TrainerFn.FITTING


def is_overfitting(trainer: Any) -> bool:
    return is_running(trainer) and bool(trainer.overfit_batches)


def is_reloading(trainer: Any) -> bool:
    """Whether a Trainer that has trained is asking for its loaders again."""
    return is_fitting(trainer) and bool(trainer.reload_dataloaders_every_n_epochs) and hosts.asks_again()


def rank_and_world_size(trainer: Trainer | None) -> tuple[int, int]:
    if trainer is None:
        return hosts.job_ranks()
    # Ranks that hold parts of one model count once here. After ddp_spawn, the parent process is on its own.
    shares = trainer.distributed_sampler_kwargs if hosts.job_ranks()[1] > 1 or is_running(trainer) else None
    return (shares["rank"], shares["num_replicas"]) if shares else (0, 1)


def show_rows_to_writers(loader: Loader) -> None:
    """A prediction writer gets `batch_indices` only from this class, under this name."""
    shown = _IndexBatchSamplerWrapper(loader.sampler)
    shown.seen_batch_indices = loader.sampler.rows_of(loader.sampler.remaining(Place(0)), 0)  # type: ignore[assignment]
    loader.batch_sampler = shown


class SameEveryPass:
    """Drives an evaluation loader."""

    active = True
    start = place = Place(0)

    def begin_pass(self) -> Place:
        return self.start


class WithoutDataset:
    """A loader as `overfit_batches` needs it: Lightning would rebuild one that shows a `dataset` and a `sampler`."""

    def __init__(self, loader: Loader) -> None:
        self._loader = loader
        self.state_dict, self.load_state_dict = loader.state_dict, loader.load_state_dict

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Any:
        return iter(self._loader)
