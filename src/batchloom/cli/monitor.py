"""Which of a run's weights are the best."""

import math
from collections.abc import Mapping
from typing import Any

from batchloom.sources.options import choice

Score = tuple[float, float]  # larger is better


class Monitor:
    def __init__(self, name: Any, mode: Any) -> None:
        self.name = None if name is None else str(name)
        if self.name is None and mode is not None:
            raise ValueError("monitor_mode has no effect without monitor. Name a metric, as in monitor=val/loss.")
        if self.name is not None and mode is None and "loss" not in self.name:
            raise ValueError(f"Is a larger {name} better? Add monitor_mode=max if so, or else monitor_mode=min.")
        self._sign = 1 if choice("monitor_mode", mode or "min", ("min", "max")) == "max" else -1

    def is_blind(self, metrics: Mapping[str, float]) -> bool:
        """Say whether `metrics` hold nothing to judge by, so that the latest weights count as the best."""
        return self.name is None and not metrics.keys() & {"val/accuracy", "val/loss", "val_loss"}

    def score(self, metrics: Mapping[str, float], step: int) -> Score:
        if self.name is None:
            loss = metrics.get("val/loss", metrics.get("val_loss"))
            return metrics.get("val/accuracy", 0.0), step if loss is None else -loss
        if self.name not in metrics:
            raise ValueError(f"monitor is {self.name!r}, but the model logged {list(metrics)}. Name one of these.")
        value = metrics[self.name]
        return -math.inf if math.isnan(value) else self._sign * value, 0.0
