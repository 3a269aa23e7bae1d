"""Loss weights that make unequal batches count as one merged batch, or every row count the same."""

import warnings
from collections.abc import Callable
from typing import Any, Literal

from batchloom.sampling.cursor import Place
from batchloom.sampling.keys import PerRow

By = Literal["rows", "tokens", "labels"] | PerRow
Across = Literal["step", "epoch"]

# What a loss is a mean over, in the steps from `first` up to `stop` of the pass that begins at a place: in one step of
# one rank or, with None, on all ranks.
Amount = Callable[[Place, int, int, int | None], float]


class LossWeights:
    def __init__(self, by: Any, amount: Amount, rank: int, ranks: int) -> None:
        self._by, self._amount, self._rank, self._ranks = by, amount, rank, ranks
        self._epoch_total: dict[tuple[int, int], float] = {}

    def are_by(self, by: Any) -> bool:
        return by == self._by if isinstance(by, str) and isinstance(self._by, str) else by is self._by

    def weight(self, start: Place, step: int, steps: int, together: range, across: str) -> float:
        """Return the share of the batch `step`, times what DDP and accumulation will divide by.

        Its pass began at `start`, and ends after batch `steps` of the epoch. The batches `together` are accumulated,
        as far as the pass has them.
        """
        if across not in ("step", "epoch"):
            raise ValueError(f'across is {across!r}. Give "step" or "epoch".')
        if not (start.done if start.legs else 0) <= step < steps:
            raise ValueError(f"batch_idx is {step}, but this epoch's batches are numbered {start.done} to {steps - 1}.")
        if across == "step":
            total = self._amount(start, max(together.start, min(start.done, step)), min(together.stop, steps), None)
        else:
            if (asked := (start.epoch, steps)) not in self._epoch_total:
                self._epoch_total = {asked: self._amount(Place(start.epoch), 0, steps, None)}
            total = self._epoch_total[asked] / -(-steps // len(together))
        amount = self._amount(start, step, step + 1, self._rank)
        if not amount and self.are_by("labels"):
            warnings.warn(
                "A training batch has no label to predict, so its mean loss is NaN, even at a weight of 0. Use larger "
                "batches, or drop the rows that keep no label. A cut or split row may be left with only its prompt.",
                stacklevel=4,
            )
        return amount * self._ranks * len(together) / total if total else 0.0
