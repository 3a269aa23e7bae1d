"""Ends a run on SIGTERM: at one step on all ranks, and with a status that says so."""

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from lightning import Trainer
from lightning.pytorch.utilities.exceptions import SIGTERMException

from batchloom.cli.console import is_first_rank
from batchloom.cli.run_folder import RunFolder

_STATUS = 128 + signal.SIGTERM


class Termination:
    """Takes SIGTERM over from Lightning, whose ranks each leave when they get it, and so crash the others."""

    def __init__(self) -> None:
        self._received = False

    def listen(self) -> None:
        """Call it within a fit. At the fit's end, Lightning puts the earlier handler back."""
        signal.signal(signal.SIGTERM, self._receive)

    def _receive(self, number: int, frame: object) -> None:
        self._received = True

    def requested(self, trainer: Trainer) -> bool:
        """Say whether any rank has got the signal. All ranks must ask together."""
        return trainer.strategy.reduce_boolean_decision(self._received, all=False)

    def stop(self, trainer: Trainer) -> None:
        # If a rank that Lightning started fails, Lightning kills the first one, which has yet to name the checkpoint.
        raise SIGTERMException(_STATUS if trainer.is_global_zero else 0)


@contextmanager
def saying_how_to_resume(folder: RunFolder, requeued: bool) -> Iterator[None]:
    """Lightning ends a run by SystemExit on Ctrl-C and on SIGTERM, and for the latter with the status of success.

    A `requeued` command is one that resumes its own folder when it is run again.
    """
    try:
        yield
    except SystemExit as stop:
        if not is_first_rank():
            raise
        advice = "It has no checkpoint to resume from."
        if folder.last.exists():
            how = "run" if requeued else f"add ckpt_path=last hydra.run.dir={folder.path} to"
            advice = f"To resume from {folder.last}, {how} the same command."
        print(f"The run was stopped before its end. {advice}", file=sys.stderr)
        if isinstance(stop, SIGTERMException):
            raise SystemExit(_STATUS) from None
        raise
