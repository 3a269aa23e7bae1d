"""The gather of ragged rows into padded batches."""

from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.lib.stride_tricks import as_strided
from torch import Tensor

from batchloom._spans import round_up
from batchloom.columns.arrays import lasting_view, row_bytes, send, upload
from batchloom.columns.column import Column
from batchloom.columns.gather import Selection

# From this many bytes of padding in a row, a Python call per row costs less than copying what is then blanked.
WIDE_STRIP_BYTES = 32 * 1024
PART_ROWS = 32_768


class Padding(NamedTuple):
    """Where the rows of a padded batch lie."""

    round_to: int | None = None
    max_length: int | None = None
    left: bool = False

    def kept(self, lengths: np.ndarray) -> np.ndarray:
        return lengths if self.max_length is None else np.minimum(lengths, self.max_length)

    def width(self, kept: np.ndarray) -> int:
        return round_up(int(kept.max()), self.round_to)

    def mask(self, kept: np.ndarray, width: int | None = None) -> np.ndarray:
        """Return a new (rows, width) mask that is True at real positions.

        >>> Padding(left=True).mask(np.array([1, 2])).tolist()
        [[False, True], [True, True]]
        """
        width = self.width(kept) if width is None else width
        return _steps(width, not self.left)[width - kept if self.left else kept]


@lru_cache(maxsize=1024)
def _steps(width: int, first: bool) -> np.ndarray:
    """Return a table whose row `edge` is `first` before that place, and the opposite from it on. It takes no room."""
    step = (np.arange(2 * width) < width) == first
    return as_strided(step[width:], (width + 1, width), (-1, 1), writeable=False)


def gather_padded(column: Column, selection: Selection, padding: Padding, fill: Tensor) -> Iterator[Tensor]:
    """Yield each batch's rows, padded with the 0-d `fill`. See Note [Host gathers].

    Each row is read through a window as wide as the batch, and whatever the window shows of other rows is blanked.
    """
    (values,) = column.parts
    view = lasting_view(values)

    def gather(part: Selection) -> Iterator[Tensor]:
        starts, lengths = column.locate(part.order)
        lengths = padding.kept(lengths)
        widths = round_up(np.maximum.reduceat(lengths, part.bounds[:-1]), padding.round_to)
        if view is None:
            assert isinstance(values, Tensor)
            return _with_torch(values, part, starts, lengths, widths, padding.left, fill)
        return map(torch.from_numpy, _with_numpy(view, part, starts, lengths, widths, padding.left, fill.numpy()))

    # In parts, so that the rows' starts and lengths take no room beside the plan.
    parts = selection.parts(max(1, PART_ROWS // selection.largest))
    return chain.from_iterable(gather(Selection(*part)) for part in parts)


def _windows(values: np.ndarray, width: int) -> np.ndarray:
    # This view runs past the end of the values, but is only read for batches whose windows all lie inside.
    return as_strided(values, (len(values), width, *values.shape[1:]), values.strides[:1] + values.strides)


def _with_numpy(
    view: Callable[[], np.ndarray],
    selection: Selection,
    starts: np.ndarray,
    lengths: np.ndarray,
    widths: np.ndarray,
    left: bool,
    fill: np.ndarray,
) -> Iterator[np.ndarray]:
    values, firsts, widest = view(), selection.bounds[:-1], int(widths.max())
    # `edges` is the place in each row's window where the padding begins or, on the left, ends.
    edges = widths.repeat(np.diff(selection.bounds)) - lengths if left else lengths
    windows_at = starts - edges if left else starts
    # Only between these places can a batch hold padding, and in a bucket that is a narrow strip.
    lows = np.zeros_like(widths) if left else np.minimum.reduceat(edges, firsts)
    highs = np.maximum.reduceat(edges, firsts) if left else widths
    windowed = (
        (np.minimum.reduceat(windows_at, firsts) >= 0)
        & (np.maximum.reduceat(windows_at, firsts) + np.maximum(widths, 1) <= len(values))
        & ((highs - lows) * row_bytes(values) < WIDE_STRIP_BYTES)
        & (row_bytes(values) > 0)
    )
    windows, blanks = _windows(values, widest), _steps(widest, left)
    plain = values.ndim == 1 and values.dtype.isnative
    # numpy blanks fastest if a position, with all its features, is one item.
    blank = fill if plain or not row_bytes(values) else _as_items(np.full((1, 1, *values.shape[1:]), fill))[0, 0]
    each = zip(selection.spans(), *(part.data for part in (widths, windowed, lows, highs)), strict=True)
    for (start, stop), width, quick, low, high in each:
        if view() is not values:
            values, windows = view(), _windows(view(), widest)
        if not quick:
            spans = zip(starts[start:stop].tolist(), lengths[start:stop].tolist(), strict=True)
            rows = (values[first : first + length] for first, length in spans)
            yield pad_rows(rows, (stop - start, width, *values.shape[1:]), left, fill)
            continue
        batch = windows[windows_at[start:stop], :width]
        if not plain:
            batch = np.ascontiguousarray(batch, dtype=fill.dtype)
        if low < high:
            (batch if plain else _as_items(batch))[:, low:high][blanks[edges[start:stop], low:high]] = blank
        yield batch


def _as_items(batch: np.ndarray) -> np.ndarray:
    return batch.reshape(*batch.shape[:2], -1).view(f"V{row_bytes(batch[0])}")[..., 0]


def pad_rows(rows: Iterable[np.ndarray], shape: tuple[int, ...], left: bool, fill: np.ndarray) -> np.ndarray:
    """Copy rows one by one, and write each place of the batch once."""
    batch, width = np.empty(shape, dtype=fill.dtype), shape[1]
    for line, row in zip(batch, rows, strict=True):
        length = len(row)
        if left:
            line[: width - length], line[width - length :] = fill, row
        else:
            line[:length], line[length:] = row, fill
    return batch


def _with_torch(
    values: Tensor,
    selection: Selection,
    host_starts: np.ndarray,
    host_lengths: np.ndarray,
    widths: np.ndarray,
    left: bool,
    fill: Tensor,
) -> Iterator[Tensor]:
    # Every shape comes from the host, so nothing here waits for the device.
    device, features = values.device, values.shape[1:]
    starts, lengths = upload(host_starts, device)[:, None], upload(host_lengths, device)[:, None]
    steps, fill = torch.arange(int(widths.max()), device=device), send(fill, device)
    for (start, stop), width in zip(selection.spans(), widths.tolist(), strict=True):
        shape = (stop - start, width)
        within: Any = steps[:width] + (lengths[start:stop] - width) if left else steps[:width]
        real = within >= 0 if left else within < lengths[start:stop]
        index = (starts[start:stop] + within).clamp_(0, len(values) - 1)
        batch = values.index_select(0, index.view(-1)).view(*shape, *features)
        yield torch.where(real.view(*shape, *(1 for _ in features)), batch, fill)
