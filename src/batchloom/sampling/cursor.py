"""The cursor: the one owner of the epoch, and of the place in it."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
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
    def start(self) -> Place:
        """Where the current epoch began or was resumed."""

    @property
    def place(self) -> Place:
        """Where a state taken now stands."""

    def begin_pass(self) -> Place: ...


@dataclass(eq=False)
class _Pass:
    start: Place
    done: int
    ended: bool = False  # whether its loop has asked for a batch after the last
    counted_from_zero: bool = False  # whether its loop numbers its batches from 0, and not on from `start`


class Cursor:
    def __init__(self) -> None:
        self.driver: Driver | None = None
        self.last_epoch: int | None = None  # of the pass that moved last, whatever was chosen since
        self._next = 0  # the epoch of the next pass
        self._pinned = False  # whether passes stay at that epoch
        self._last: _Pass | None = None  # the pass that moved last, unless another epoch or place was chosen since
        self._open: list[_Pass] = []  # the passes that have begun and may go on
        self._loaded: tuple[Place, bool, int] | None = None  # what `restore` got, until a pass begins

    @property
    def driven(self) -> bool:
        return self.driver is not None and self.driver.active

    @property
    def pinned(self) -> bool:
        return self._pinned or (self._loaded is not None and self._loaded[1])

    @property
    def epoch(self) -> int:
        """The epoch of the running pass, or else of the next."""
        if self.driver is not None and self.driver.active:
            return self.driver.start.epoch
        return self.place.epoch if self._last in self._open else self._next

    @property
    def loaded(self) -> Place | None:
        """The place that was restored, if the next pass will go on from it."""
        return self._loaded[0] if self._loaded is not None and self._loaded[0].epoch == self._next else None

    @property
    def place(self) -> Place:
        """Where a state taken now stands."""
        if self.driver is not None and self.driver.active:
            return self.driver.place
        if (last := self._last) is None or (self._pinned and self._next != last.start.epoch):
            return self.loaded or Place(self._next)
        if last.ended:  # a loop that sets the epochs has yet to set the next
            return Place(self._next + self._pinned)
        return last.start._replace(done=last.done)

    @property
    def passed_over(self) -> int:
        """How many epochs after that of `place` other passes have used up."""
        if self._pinned or self.driven:
            return 0
        return max(self._next - self.place.epoch - 1, 0) if self._loaded is None else self._loaded[2]

    @property
    def start(self) -> Place:
        """Where the pass began whose batches a loop has in hand. It may have drawn them all."""
        if self.driver is not None and self.driver.active:
            return self.driver.start
        return self.place if self._last is None else self._last.start

    def uncounted(self, batch_idx: int) -> int:
        """Return how many batches a loop's numbers leave out: `enumerate` begins a resumed pass at 0."""
        if self.driven or (last := self._last) is None:
            return 0
        last.counted_from_zero |= batch_idx < last.start.done
        return last.start.done if last.counted_from_zero else 0

    def set_epoch(self, epoch: int) -> None:
        if self._last is not None and (self._last.ended or self._last.start.epoch != epoch):
            self._last = None
        self._next, self._pinned = epoch, True

    def unpin(self) -> None:
        """Move on from an epoch that was set, and let each further pass move on too."""
        if self._pinned:
            self._next, self._pinned = self._next + 1, False

    def restore(self, place: Place, pinned: bool, passed_over: int = 0) -> None:
        """A state does not pin the epoch by itself: the loop that goes on from it may never set one."""
        self._next, self._pinned, self._loaded = place.epoch, self._pinned and pinned, (place, pinned, passed_over)
        self._last, self._open = None, []

    def take_epoch(self) -> int:
        """Return the epoch of a pass that begins now."""
        epoch = self._next
        if not self._pinned:
            self._next += 1 + (0 if self._loaded is None else self._loaded[2])
        return epoch

    def walk(self, batches_from: Callable[[Place, ExitStack], Iterable[Any]]) -> Iterator[Any]:
        """Yield the batches of one pass, and keep its place. Nothing happens before the first is asked for."""
        if self.driver is not None and self.driver.active:
            self._loaded = self.last_epoch = None  # or they would outlive the driver's passes
            with ExitStack() as cleanup:
                yield from batches_from(self.driver.begin_pass(), cleanup)
            return
        start = self.loaded or Place(self._next)
        self.take_epoch()
        self._last = this = _Pass(start, start.done)
        self._loaded = None
        self._open.append(this)
        try:
            with ExitStack() as cleanup:
                for this.done, batch in enumerate(batches_from(start, cleanup), start.done + 1):
                    self._last, self.last_epoch = this, start.epoch
                    yield batch
            this.ended, self._last = True, this
        finally:
            if this in self._open:
                self._open.remove(this)

    def warn_if_only_looked(self) -> None:
        """Warn if the last pass took one batch, and the next will leave out the rest of its epoch."""
        if (last := self._last) is None or last.ended or last in self._open or self._pinned or self.driven:
            return
        if last.done == last.start.done + 1:
            warnings.warn(
                f"A pass over epoch {last.start.epoch} was left after one batch, so loader.epoch is {self._next} and "
                "a loop from there skips the rest. To look at a batch, take it from another loader.",
                stacklevel=3,
            )

    def warn_if_unclear(self) -> None:
        if self._open and self._last is not None and self._last not in self._open and not self.driven:
            warnings.warn(
                "This state is that of the pass that ran last, which has ended, while an earlier pass is still open. "
                "If that is your training loop, take the state before you look at the loader, or after the next batch.",
                stacklevel=3,
            )

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "driver": None, "_open": []}
