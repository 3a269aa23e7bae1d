"""Opening .npz, .npy and .pt files as named arrays, without running any code that they may hold."""

import pickle
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch


def open_arrays(path: Path) -> dict[str, np.ndarray] | np.ndarray:
    """Return a file's arrays by name, or its one unnamed array."""
    suffix = path.suffix.lower()
    if suffix in (".npz", ".npy"):
        return _open_numpy(path)
    if suffix in (".pt", ".pth"):
        return _open_torch(path)
    raise ValueError(
        f"The name of {path} does not end in .npz, .npy or .pt. Save the arrays with numpy or torch or, for a CSV, "
        "JSON Lines or Parquet file, use the table source (data/source=table)."
    )


def _open_numpy(path: Path) -> dict[str, np.ndarray] | np.ndarray:
    try:
        with path.open("rb") as file:
            stored = np.load(file, allow_pickle=False)
            if not isinstance(stored, np.ndarray):
                return {name: np.asarray(array) for name, array in stored.items()}
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error):
        raise ValueError(
            f"Cannot read {path}: it is damaged, or holds Python objects, which are never unpickled. Save it again "
            "with np.savez, as arrays of numbers or strings (labels.astype(str))."
        ) from None
    return {name: stored[name] for name in stored.dtype.names} if stored.dtype.names else stored


def _open_torch(path: Path) -> dict[str, np.ndarray] | np.ndarray:
    try:
        stored = torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, LookupError, OSError):
        raise ValueError(
            f"Cannot read {path}: it is damaged, or holds Python objects, which are never unpickled. Save it again "
            'as a dict of tensors: torch.save({"x": x, "y": y}, path).'
        ) from None
    if isinstance(stored, tuple | list) and len(stored) == 2:
        stored = dict(zip("xy", stored, strict=True))
    if isinstance(stored, Mapping):
        return {str(name): _array(path, f"{name!r}", value) for name, value in stored.items()}
    return _array(path, "the content", stored)


def _array(path: Path, what: str, value: Any) -> np.ndarray:
    if isinstance(value, torch.Tensor) and not value.is_nested:
        value = value.detach().to_dense()
        # numpy lacks the narrow floats.
        return (value.float() if value.is_floating_point() and value.itemsize < 4 else value).numpy()
    kind = str if isinstance(value, list) and value and isinstance(value[0], str) else (int, float)
    if isinstance(value, str | int | float) or (isinstance(value, list) and all(isinstance(v, kind) for v in value)):
        return np.asarray(value)
    raise TypeError(
        f"In {path}, {what} is a {type(value).__name__}. Save one tensor, a pair (x, y), or a dict of tensors."
    )
