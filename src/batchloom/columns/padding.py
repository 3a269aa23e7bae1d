"""The gather of ragged rows into padded batches."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.lib.stride_tricks import as_strided
from torch import Tensor

from batchloom._spans import round_up
from batchloom.columns.arrays import lasting_view, upload
from batchloom.columns.gather import Selection, row_bytes, starts_and_lengths
from batchloom.columns.ragged import Ragged

# From this many bytes a row, a Python call per row costs less than copying what is then blanked.
WIDE_ROW_BYTES = 16 * 1024


class Padding(NamedTuple):
    """Where the rows of a padded batch lie."""

    round_to: int | None = None
    max_length: int | None = None
    left: bool = False

    def kept(self, lengths: np.ndarray) -> np.ndarray:
        return lengths if self.max_length is None else np.minimum(lengths, self.max_length)

    def width(self, kept: np.ndarray) -> int:
        return round_up(int(kept.max()), self.round_to)

    def mask(self, kept: np.ndarray) -> np.ndarray:
        """Return a new (rows, width) mask that is True at real positions.

        >>> Padding(left=True).mask(np.array([1, 2])).tolist()
        [[False, True], [True, True]]
        """
        width = self.width(kept)
        steps = np.arange(width - 1, -1, -1, dtype=np.int32) if self.left else np.arange(width, dtype=np.int32)
        return steps < kept.astype(np.int32)[:, None]


def gather_padded(column: Ragged, selection: Selection, padding: Padding, fill: Tensor) -> Iterator[Tensor]:
    """Yield each batch's rows, padded with the 0-d `fill`. See Note [Host gathers].

    Each row is read through a window as wide as the batch, and whatever the window shows of other rows is blanked.
    """
    if not len(selection):
        return iter(())
    starts, lengths = starts_and_lengths(column, selection.order)
    lengths = padding.kept(lengths)
    widths = round_up(np.maximum.reduceat(lengths, selection.bounds[:-1]), padding.round_to)
    view = lasting_view(column.values)
    if view is None:
        assert isinstance(column.values, Tensor)
        return _with_torch(column.values, selection, starts, lengths, widths, padding.left, fill)
    return map(torch.from_numpy, _with_numpy(view, selection, starts, lengths, widths, padding.left, fill.numpy()))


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
    windowed = (
        (np.minimum.reduceat(windows_at, firsts) >= 0)
        & (np.maximum.reduceat(windows_at, firsts) + np.maximum(widths, 1) <= len(values))
        & (widths * row_bytes(values) < WIDE_ROW_BYTES)
    )
    windows = _windows(values, widest)
    step = np.arange(2 * widest) < widest if left else np.arange(2 * widest) >= widest
    blanks = as_strided(step[widest:], (widest + 1, widest), (-1, 1))  # row `edge` is True at that edge's padding
    plain = values.ndim == 1 and values.dtype.isnative
    for (start, stop), width, quick in zip(selection.spans(), widths.tolist(), windowed.tolist(), strict=True):
        if view() is not values:
            values, windows = view(), _windows(view(), widest)
        if not quick:
            yield _row_by_row(values, starts[start:stop], lengths[start:stop], width, left, fill)
            continue
        batch = windows[windows_at[start:stop], :width]
        if plain:
            np.copyto(batch, fill, where=blanks[edges[start:stop], :width])
        else:
            batch = np.ascontiguousarray(batch, dtype=fill.dtype)
            batch[blanks[edges[start:stop], :width]] = fill
        yield batch


def _row_by_row(
    values: np.ndarray, starts: np.ndarray, lengths: np.ndarray, width: int, left: bool, fill: np.ndarray
) -> np.ndarray:
    batch = np.empty((len(starts), width, *values.shape[1:]), dtype=fill.dtype)
    for row, start, length in zip(batch, starts.tolist(), lengths.tolist(), strict=True):
        if left:
            row[: width - length], row[width - length :] = fill, values[start : start + length]
        else:
            row[:length], row[length:] = values[start : start + length], fill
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
    steps, fill = torch.arange(int(widths.max()), device=device), fill.to(device, non_blocking=True)
    for (start, stop), width in zip(selection.spans(), widths.tolist(), strict=True):
        shape = (stop - start, width)
        within: Any = steps[:width] + (lengths[start:stop] - width) if left else steps[:width]
        real = within >= 0 if left else within < lengths[start:stop]
        index = (starts[start:stop] + within).clamp_(0, len(values) - 1)
        batch = values.index_select(0, index.view(-1)).view(*shape, *features)
        yield torch.where(real.view(*shape, *(1 for _ in features)), batch, fill)
