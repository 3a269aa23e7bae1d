"""Stands in for the top-level `conf/` folder in an editable install. The wheel holds that folder instead."""

import importlib.util
import sys
from pathlib import Path

_spec = importlib.util.spec_from_file_location(__name__, Path(__file__).parents[2] / "conf" / "__init__.py")
assert _spec is not None
sys.modules[__name__] = importlib.util.module_from_spec(_spec)
