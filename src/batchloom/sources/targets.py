"""Telling the task from a target that has one value per row."""

import logging

import numpy as np

log = logging.getLogger(__name__)

FEW_CLASSES = 20


def infer_task(name: str, distinct: np.ndarray) -> str:
    """Choose the task and report it. `distinct` has one number for each distinct target, or NaN if that is a word."""
    numbers = np.unique(distinct[np.isfinite(distinct)])
    level = logging.INFO
    # A few words among many numbers are typing mistakes, which regression then refuses by name.
    if 2 * np.isfinite(distinct).sum() <= len(distinct):
        task, reason = "classification", "it holds words"
    elif (numbers % 1).any():
        task, reason = "regression", "it holds fractions"
    else:
        numbered = numbers[0] in (0, 1) and numbers[-1] - numbers[0] + 1 == len(numbers)
        task = "classification" if numbered or len(numbers) <= FEW_CLASSES else "regression"
        reason = f"it holds {len(numbers)} distinct whole numbers from {numbers[0]:g} to {numbers[-1]:g}"
        if (words := np.isnan(distinct).sum()) and task == "classification":
            reason += f", and {words} word(s) that count as classes too unless the option missing lists them"
        if len(numbers) + words > 2:
            level = logging.WARNING
    log.log(level, "Inferred task=%s for the target %r, as %s. Set task to choose yourself.", task, name, reason)
    return task
