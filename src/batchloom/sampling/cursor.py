"""The cursor: the one owner of the epoch, and of the place in it."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from typing import Any, NamedTuple, Protocol

from batchloom.sampling.planner import Legs


class Place(NamedTuple):
    """`done` counts this rank's batches. After `legs` it begins above 0, so that it ends at the epoch's length."""

    epoch: int
    done: int = 0
    legs: Legs = ()


class Driver(Protocol):
    """Something that counts steps itself, as a Trainer does. While it is active, the cursor follows it."""

    @property
    def active(self) -> bool: ...

    @property
    def place(self) -> Place:
        """The current epoch, with its legs."""

    def begin_pass(self) -> Place: ...


class Cursor:
    def __init__(self) -> None:
        self.driver: Driver | None = None
        self._next = 0  # the epoch of the next pass
        self._pinned = False  # whether passes stay at that epoch
        # Of the pass that last gave a batch, unless that has ended. A plain tuple is quicker to make for each batch.
        self._place: tuple[int, int, Legs] | None = None
        self._resuming = False  # whether the next pass goes on from there
        self._passed_over = 0  # as it was when that place was saved
        self._open: list[object] = []  # the passes that have begun and may go on
        self._last: object = None  # the pass that moved last

    @property
    def driven(self) -> bool:
        return self.driver is not None and self.driver.active

    @property
    def pinned(self) -> bool:
        return self._pinned

    @property
    def epoch(self) -> int:
        """The epoch of the running pass, or else of the next."""
        if self.driver is not None and self.driver.active:
            return self.driver.place.epoch
        return self.place.epoch if self._last in self._open else self._next

    @property
    def place(self) -> Place:
        """Where a state taken now stands."""
        if self._place is None or (self._pinned and self._next != self._place[0]):
            return Place(self._next)
        return Place(*self._place)

    @property
    def passed_over(self) -> int:
        """How many epochs after that of `place` other passes have used up."""
        if self._place is None or self._pinned:
            return 0
        return self._passed_over if self._resuming else max(self._next - self._place[0] - 1, 0)

    def set_epoch(self, epoch: int) -> None:
        self._next, self._pinned = epoch, True

    def unpin(self) -> None:
        """Move on from an epoch that was set, and let each further pass move on too."""
        if self._pinned:
            self._next, self._pinned = self._next + 1, False

    def restore(self, place: Place, pinned: bool, passed_over: int = 0) -> None:
        self._next, self._pinned, self._place, self._resuming = place.epoch, pinned, place, True
        self._passed_over, self._open = passed_over, []

    def take_epoch(self) -> int:
        """Return the epoch of a pass that begins now."""
        epoch = self._next
        if not self._pinned:
            self._next += 1 + (self._passed_over if self._resuming else 0)
        return epoch

    def walk(self, batches_from: Callable[[Place, ExitStack], Iterable[Any]]) -> Iterator[Any]:
        """Yield the batches of one pass, and keep its place. Nothing happens before the first is asked for."""
        if self.driver is not None and self.driver.active:
            with ExitStack() as cleanup:
                yield from batches_from(self.driver.begin_pass(), cleanup)
            return
        resumed = self.place if self._resuming else None
        epoch = self.take_epoch()
        start = resumed if resumed is not None and resumed.epoch == epoch else Place(epoch)
        this = object()
        self._resuming, self._place, self._last = False, start, this
        self._open.append(this)
        try:
            with ExitStack() as cleanup:
                for done, batch in enumerate(batches_from(start, cleanup), start.done + 1):
                    self._place, self._last = (epoch, done, start.legs), this
                    yield batch
            self._place, self._last = None, this
        finally:
            if this in self._open:
                self._open.remove(this)

    def warn_if_unclear(self) -> None:
        if self._open and self._last not in self._open and not self.driven:
            warnings.warn(
                "This state is that of the pass that ran last, which has ended, while an earlier pass is still open. "
                "If that is your training loop, take the state before you look at the loader, or after the next batch.",
                stacklevel=3,
            )

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "driver": None, "_open": [], "_last": None}
