"""The compiled kernel, if the install could build it. `BATCHLOOM_GATHER=portable` leaves it unused."""

import os
from importlib import import_module
from importlib.util import find_spec
from typing import Any

_NAME = "batchloom.columns.kernel"

kernel: Any = import_module(_NAME) if os.environ.get("BATCHLOOM_GATHER") != "portable" and find_spec(_NAME) else None


def gather_form() -> str:
    """Return which form gathers contiguous columns on the host: "compiled" or "portable"."""
    return "portable" if kernel is None else "compiled"
