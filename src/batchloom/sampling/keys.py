"""Keys and weights: the one value per row that a plan is made from."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from functools import partial
from typing import Any, TypeVar

import numpy as np
from torch import Tensor
from torch.utils.data import IterableDataset

from batchloom._spans import in_blocks
from batchloom.sampling.randomness import Seeded

OneKey = Callable[[Any], Any] | str | int
Key = OneKey | tuple[OneKey, ...]
PerRow = Sequence[Any] | np.ndarray | Tensor  # one value for each row

T = TypeVar("T")

_SCAN_BLOCK = 64
_NARROW_KEYS = 2**30  # below this, a key can be rounded up within 32 bits


def check_key(key: Any, *, several: bool = True) -> Key | None:
    if isinstance(key, Sequence) and not isinstance(key, str | bytes):  # a config gives a list
        if not len(key) or any(each is None for each in key):
            raise ValueError(f"key is {key!r:.40}. Give one or more fields, such as ('source', 'target').")
        if any(isinstance(each, tuple | list) and len(each) > 1 for each in key) and several:
            raise TypeError(f"key is {key!r:.40}. Give one tuple of fields, with none inside it.")
        if not several and len(key) > 1:
            raise TypeError(f"key is {key!r:.40}, but this strategy takes one length. Give one, or use TokenBudget.")
        keys: Any = tuple(check_key(each, several=False) for each in key)
        return keys if len(keys) > 1 else keys[0]
    if isinstance(key, bool) or not (key is None or callable(key) or isinstance(key, str | int)):
        raise TypeError(f"key is {key!r:.40}. Give a function of a sample, or a field's name or position.")
    return key


def field_of(sample: Any, key: str | int) -> Any:
    """Return the field or attribute that `key` names."""
    if isinstance(sample, Mapping):
        if key in sample:
            return sample[key]
        names = list(sample.keys())
    elif isinstance(key, int) and isinstance(sample, tuple | list):
        if -len(sample) <= key < len(sample):
            return sample[key]
        names = list(range(len(sample)))
    elif isinstance(key, str) and not callable(getattr(sample, key, len)):
        return getattr(sample, key)
    else:
        public = [name for name in getattr(sample, "__dict__", ()) if not name.startswith("_")]
        names = list(getattr(sample, "_fields", range(len(sample)) if isinstance(sample, tuple | list) else public))
    raise ValueError(f"key={key!r} is not a field or attribute of this {type(sample).__name__}. It has {names}.")


def has_axis(value: Any) -> bool:
    return isinstance(value, list) or (isinstance(value, Tensor | np.ndarray) and value.ndim > 0)


def length_or_value(value: Any) -> Any:
    return len(value) if has_axis(value) else value


def key_function(key: Key) -> Callable[[Any], Any]:
    if isinstance(key, tuple):
        return partial(_each_key, [key_function(each) for each in key])
    return key if callable(key) else partial(_field_key, key)  # no lambda, as it may be sent to a worker


def _each_key(functions: list[Callable[[Any], Any]], sample: Any) -> list[Any]:
    return [function(sample) for function in functions]


def _field_key(key: str | int, sample: Any) -> Any:
    return length_or_value(field_of(sample, key))


def refuse_streams(data: Any) -> None:
    if isinstance(data, IterableDataset | Iterator):
        raise TypeError(
            f"A {type(data).__name__} is iterable-style and not map-style, but a plan picks rows by number. To stream "
            "Parquet files exactly, give Shards(paths) to a TensorDataModule or TensorLoader. Any other stream can go "
            "to a DataLoader with one of our collates, as in collate_fn=CausalLM(fold=True)."
        )


def dataset_length(dataset: Any) -> int:
    """Return the row count of a map-style dataset, and refuse any other kind."""
    kind = type(dataset)
    if kind.__name__ == "DataFrame" or (kind.__module__ == "pyarrow.lib" and hasattr(kind, "column_names")):
        raise TypeError(f"A {kind.__name__} is indexed by column. Give it to a TensorDataModule or TensorLoader.")
    refuse_streams(dataset)
    if not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
        raise TypeError(
            f"A {kind.__name__} is not a map-style dataset. Give one with __len__ and __getitem__, such as a list. "
            "Columns and Shards go to a TensorDataModule or TensorLoader."
        )
    if isinstance(dataset, Mapping):
        raise TypeError(
            f"A {type(dataset).__name__} with the keys {list(dataset)[:5]} is not a dataset of numbered rows. "
            "Choose one split from it or, if it holds columns, use TensorLoader or TensorDataModule, after "
            "as_columns if they are lists."
        )
    return len(dataset)


def read_each(dataset: Any, rows: list[int]) -> list[Any]:
    samples: list[Any] = []
    try:
        for row in rows:
            samples.append(dataset[row])
    except Exception as error:
        error.add_note(f"This happened in row {rows[len(samples)]} of the dataset.")
        raise
    return samples


def fetch(dataset: Any, rows: list[int]) -> Any:
    """Read samples as torch's DataLoader does. An error names its row."""
    if (fetch_many := getattr(dataset, "__getitems__", None)) is None:
        return read_each(dataset, rows)
    try:
        return fetch_many(rows)
    except Exception as error:
        failing = next(([row] for row in rows if _fails(fetch_many, [row])), rows)
        error.add_note(f"This happened in row {' or '.join(map(str, failing))} of the dataset.")
        raise


def _fails(function: Callable[[Any], Any], argument: Any) -> bool:
    try:
        function(argument)
    except Exception:
        return True
    return False


def keys_of_samples(function: Callable[[Any], Any], samples: Sequence[Any], rows: list[int]) -> list[Any]:
    """Apply a function to the samples of these rows. An error names its row."""
    keys: list[Any] = []
    try:
        for sample in samples:
            keys.append(_plain(function(sample)))
    except Exception as error:
        error.add_note(f"This happened with the key of row {rows[len(keys)]}, a {type(sample).__name__}.")
        raise
    return keys


def samples_of(dataset: Any, rows: list[int]) -> list[Any]:
    samples = fetch(dataset, rows)
    return samples if isinstance(samples, list) else read_each(dataset, rows)  # else __getitems__ gave a ready batch


def row_blocks_of(dataset: Any, rows: np.ndarray | None = None) -> list[Sequence[int]]:
    chosen = range(len(dataset)) if rows is None else rows.tolist()
    return [chosen[start : start + _SCAN_BLOCK] for start in range(0, len(chosen), _SCAN_BLOCK)]


def with_progress(results: Iterable[T], blocks: list[Sequence[int]]) -> list[T]:
    """Collect what is found in each block of rows. A scan that takes a while shows its progress."""
    from tqdm.auto import tqdm

    found = []
    with tqdm(total=sum(map(len, blocks)), desc="Reading keys", unit="row", delay=0.5) as progress:
        for result, block in zip(results, blocks, strict=False):
            found.append(result)
            progress.update(len(block))
    return found


def scan_blocks(dataset: Any, function: Callable[[list[Any], list[int]], T], rows: np.ndarray | None = None) -> list[T]:
    """Read a dataset, or some of its rows, and return `function(samples, rows)` for each block of them."""
    blocks = row_blocks_of(dataset, rows)
    results = (function(samples_of(dataset, block), block) for block in map(list, blocks))
    # Seeded, so that every rank and every restart finds the same in a dataset that augments at random.
    return Seeded()(0, with_progress, results, blocks)


def scan(dataset: Any, function: Callable[[Any], Any]) -> np.ndarray:
    """Read a dataset, and return the key that a function gives for each sample."""
    return as_keys([key for block in scan_blocks(dataset, partial(keys_of_samples, function)) for key in block])


def _plain(key: Any) -> Any:
    """Tensors hash by identity and lists not at all, so neither could be compared as keys."""
    if isinstance(key, Tensor | np.ndarray | np.generic):
        key = key.tolist()
    return tuple(map(_plain, key)) if isinstance(key, tuple | list) else key


def _as_array(values: Any, most_axes: int = 1) -> np.ndarray | None:
    if isinstance(values, Tensor):
        values = values.detach().cpu()
        values = values.double() if values.is_floating_point() else values
    try:
        array = np.asarray(values)
        if most_axes > 1 and array.dtype == object and isinstance(array.flat[0], tuple):  # as a scan gives them
            array = np.array(array.tolist())
    except (ValueError, TypeError, RuntimeError, IndexError):
        return None
    if array.ndim == most_axes == 2 and array.shape[1] < 2:
        array = array[:, 0] if array.shape[1] else array.astype(object)
    return array if 1 <= array.ndim <= most_axes and array.dtype.kind in "biuf" else None


def as_keys(keys: Any, *, as_lengths: bool = False, narrow: bool = False) -> np.ndarray:
    """Return a new array with one key per row: int64, float64 or, for strings and tuples, objects.

    With `as_lengths`, tuples of numbers become the lines of an array with two axes. With `narrow`, small integers
    become int32.
    """
    if isinstance(keys, str | Mapping | Set) or not hasattr(keys, "__len__"):
        raise TypeError(f"keys is a {type(keys).__name__}. Give one key per row, such as a list of lengths.")
    array = _as_array(keys, 1 + as_lengths)
    # numpy makes floats of a list that holds both huge and negative integers, such as hashes, and floats would collide.
    if array is None or (array.dtype.kind == "f" and isinstance(keys, list | tuple) and set(map(type, keys)) == {int}):
        return np.fromiter(map(_plain, keys), dtype=object, count=len(keys))
    if array.dtype.kind == "f" and not np.isfinite(array).all():
        row = np.nonzero(~np.isfinite(array))[0][0]
        raise ValueError(f"The key of row {row} is {array[row]}. Give every row a finite key.")
    if narrow and array.dtype.kind != "f" and array.size and array.min() >= 0 and array.max() < _NARROW_KEYS:
        return array.astype(np.int32)
    return array.astype(np.float64 if array.dtype.kind == "f" else np.int64)


def codes_of(keys: np.ndarray) -> np.ndarray:
    """Number the distinct keys from 0: numbers in rising order, and others as they first appear."""
    if keys.dtype == object:
        seen: dict[Any, int] = {}
        try:
            return np.fromiter((seen.setdefault(key, len(seen)) for key in keys), np.int64, len(keys))
        except TypeError as error:
            raise TypeError(f"Keys cannot be compared ({error}). Give numbers, strings or tuples.") from None
    if keys.ndim > 1:
        return np.unique(keys, axis=0, return_inverse=True)[1].reshape(-1)
    return histogram(keys)[2]


def _fit_a_table(keys: np.ndarray) -> bool:
    """Whether the keys are so small that counting them beats sorting."""
    return keys.dtype.kind == "i" and keys.min() >= 0 and keys.max() <= 4 * len(keys)


def tally(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct numbers in rising order, in 64 bits, and how often each occurs."""
    if not _fit_a_table(keys):
        distinct, counts = np.unique(keys, return_counts=True)
        return distinct.astype(np.result_type(distinct, np.int64)), counts
    counts = np.bincount(keys)
    return np.flatnonzero(counts), counts[counts > 0]


def places_among(tops: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Return for each key the first of the rising `tops` that it does not exceed, in the narrowest type."""
    places = np.empty(len(keys), dtype=np.min_scalar_type(len(tops)))
    table = tops.searchsorted(np.arange(tops[-1] + 1)).astype(places.dtype) if _fit_a_table(keys) else None
    for block in in_blocks(len(keys)):
        places[block] = tops.searchsorted(keys[block]) if table is None else table.take(keys[block])
    return places


def histogram(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return what `tally` does, and each row's place among the distinct numbers."""
    if _fit_a_table(keys):
        distinct, counts = tally(keys)
        return distinct, counts, places_among(distinct, keys)
    distinct, places, counts = np.unique(keys, return_inverse=True, return_counts=True)
    return distinct.astype(np.result_type(distinct, np.int64)), counts, places


def as_amounts(values: Any, rows: int, name: str) -> np.ndarray:
    """Return one finite number of at least 0 per row, as a new float64 array."""
    array = None if isinstance(values, str) else _as_array(values)
    if array is None:
        raise TypeError(f"{name} is {values!r:.40}. Give one number per row.")
    if len(array) != rows:
        raise ValueError(f"{name} has {len(array)} numbers, but there are {rows} rows. Give one per row.")
    if (bad := np.flatnonzero(~np.isfinite(array) | (array < 0))).size:
        raise ValueError(f"{name} is {array[bad[0]]} at row {bad[0]}. Give finite numbers of at least 0.")
    return array.astype(np.float64)


def balanced_weights(classes: PerRow) -> np.ndarray:
    """Return row weights under which every class is drawn equally often.

    >>> balanced_weights(["a", "b", "a"]).tolist()
    [0.5, 1.0, 0.5]
    """
    if not len(keys := as_keys(classes)):
        raise ValueError("balanced_weights got no classes. Give one per row.")
    codes = codes_of(keys)
    return 1 / np.bincount(codes)[codes]


def digest(*arrays: np.ndarray) -> str:
    """Return a short hash that is the same in every process, and the same for int32 and int64."""
    hasher = hashlib.sha256()
    for array in arrays:
        flat = np.ascontiguousarray(codes_of(array) if array.dtype == object else array).reshape(-1)
        for block in in_blocks(len(flat)):
            hasher.update((flat[block].astype(np.int64) if flat.dtype == np.int32 else flat[block]).data)
    return hasher.hexdigest()[:16]
