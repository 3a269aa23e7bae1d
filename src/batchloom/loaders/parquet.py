"""Parquet files behind any fsspec URL: finding them, what their footers say, and reading one row group."""

import hashlib
import io
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from glob import has_magic
from typing import Any, NamedTuple

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from batchloom._spans import offsets_of

_MAGIC = b"PAR1"
_ENDINGS = ("", "parquet", "parq", "pq")
_FOOTERS_AT_ONCE = 16
_WIDTHS = {"BOOLEAN": 1, "INT32": 4, "FLOAT": 4}  # and 8 for other numbers
_OFFSET_BYTES = 12  # a row of lists or strings has Arrow's offset, and ours


class File(NamedTuple):
    system: Any
    path: str
    name: str  # for messages
    size: int
    footer: Any
    schema: pa.Schema
    leaves: dict[str, range]  # the numbers of Parquet's own columns that hold each top-level one
    contents: str  # a hash of the footer, which stays when the file is copied
    stamp: str  # which also changes when the file is written again

    def read(self, group: int, columns: Sequence[str]) -> pa.Table:
        with naming(self.name):
            reader = pq.ParquetFile(_Ranges(self), metadata=self.footer, pre_buffer=False)
            return reader.read_row_group(group, columns, use_threads=False).select(columns)

    def check_size(self) -> None:
        with naming(self.name):
            if (size := self.system.size(self.path)) != self.size:
                raise ValueError(f"It had {self.size:,} bytes, and now has {size:,}. Make the Shards anew.")

    def rows(self) -> np.ndarray:
        """Return each row group's row count."""
        return np.array([self.footer.row_group(group).num_rows for group in range(self.footer.num_row_groups)])

    def chunks(self, leaf: int) -> list[Any]:
        return [self.footer.row_group(group).column(leaf) for group in range(self.footer.num_row_groups)]

    def bytes_in_memory(self, columns: Sequence[str]) -> np.ndarray:
        """Estimate each row group's decoded size. Seeded orders depend on this."""
        rows, total = self.rows(), np.zeros(self.footer.num_row_groups)
        for leaf in (leaf for name in columns for leaf in self.leaves[name]):
            column = self.footer.schema.column(leaf)
            is_text = column.physical_type == "BYTE_ARRAY"
            bits = re.search(r"bitWidth=(\d+)", str(column.logical_type))
            width = int(bits[1]) // 8 if bits else column.length or _WIDTHS.get(column.physical_type, 8)
            total += [_text_bytes(chunk) if is_text else chunk.num_values * width for chunk in self.chunks(leaf)]
            total += rows * _OFFSET_BYTES * (is_text or column.max_repetition_level > 0)
        return total


def _count_leaves(kind: pa.DataType) -> int:
    kind = getattr(kind, "storage_type", kind)
    return sum(_count_leaves(kind.field(at).type) for at in range(kind.num_fields)) or 1


def _text_bytes(chunk: Any) -> float:
    """Strings that repeat are stored once. The least and the greatest then say how long they are."""
    known = chunk.statistics
    length = (len(known.min_raw) + len(known.max_raw)) / 2 if known is not None and known.has_min_max else 0
    return max(chunk.total_uncompressed_size, length * chunk.num_values if chunk.has_dictionary_page else 0)


class _Ranges(io.RawIOBase):
    """A file of which just the bytes that are asked for are fetched. It holds no handle that threads would share."""

    def __init__(self, file: File) -> None:
        self._file, self._at = file, 0

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._at = offset + (0, self._at, self._file.size)[whence]
        return self._at

    def read(self, size: int = -1) -> bytes:
        start, self._at = self._at, self._file.size if size < 0 else min(self._at + size, self._file.size)
        return _fetch(self._file.system, self._file.path, start, self._at)


def _fetch(system: Any, path: str, start: int, stop: int) -> bytes:
    found = system.cat_file(path, start=start, end=stop) if start < stop else b""
    if len(found) != stop - start:
        raise OSError(f"{stop - start:,} bytes were asked for, but {len(found):,} came. A server must serve ranges.")
    return found


@contextmanager
def naming(name: str) -> Iterator[None]:
    """Let an error say which file it is about. It keeps its type, which a caller may be catching."""
    try:
        yield
    except Exception as error:
        if len(error.args) == 1:
            error.args = (f"{name}: {error.args[0]}",)
        if name not in str(error):
            error.add_note(f"This happened in {name}.")
        raise


def find_files(url: str, storage_options: dict[str, Any]) -> list[File]:
    """Return the files with rows that a file's name, a folder or a glob stands for, in the order of their names."""
    system, root = fsspec.url_to_fs(url, **storage_options)
    if system.isdir(root) and (found := system.find(root)) not in ([], [root]):
        paths = [path for path in _visible(found, root) if _ending(path) in _ENDINGS]
    elif has_magic(root) and not system.exists(root):
        fixed = re.split(r"[*?\[]", root)[0].rpartition("/")[0]
        paths = _visible(
            [path for path, info in system.glob(root, detail=True).items() if info["type"] == "file"], fixed
        )
    else:
        paths = [root] if system.isfile(root) else []
    if not paths:
        raise ValueError(f"No Parquet file was found at {url}. Give a file, a folder of .parquet files, or a glob.")
    with ThreadPoolExecutor(_FOOTERS_AT_ONCE) as pool:
        files = pool.map(partial(_opened, system), sorted(paths))
        return [file for file in files if file is not None and file.footer.num_rows]


def _visible(paths: list[str], root: str) -> list[str]:
    """Leave out `_SUCCESS`, checksums, and the folders of unfinished writes."""
    return [path for path in paths if not re.search(r"(^|/)[._]", path.removeprefix(root))]


def _ending(path: str) -> str:
    name = path.rpartition("/")[2]
    return name.rpartition(".")[2].lower() if "." in name else ""


def _opened(system: Any, path: str) -> File | None:
    name = path.partition("?")[0] if "://" in path else path  # a query may hold a secret
    with naming(name):
        info = system.info(path)
        if (size := info["size"]) is None:
            raise ValueError("Its size is unknown, so its footer cannot be found. Serve it with its length.")
        if not size:
            return None
        tail = _fetch(system, path, max(size - 8, 0), size)
        if tail[4:] != _MAGIC or (length := int.from_bytes(tail[:4], "little")) > size - 12:
            raise ValueError("It has no Parquet footer, so it is truncated or no Parquet file. Replace or remove it.")
        raw = _fetch(system, path, size - 8 - length, size - 8)
        try:
            footer = pq.read_metadata(pa.BufferReader(_MAGIC + raw + tail))
        except OSError as error:
            raise ValueError(f"Its footer is damaged ({error}). Replace or remove it.") from None
    contents = hashlib.sha256(b"%d %b" % (size, raw)).hexdigest()
    written = [str(info.get(key)) for key in ("mtime", "created", "LastModified", "updated", "ETag", "etag")]
    schema = footer.schema.to_arrow_schema().remove_metadata()
    bounds = offsets_of([_count_leaves(kind) for kind in schema.types]).tolist()
    leaves = dict(zip(schema.names, map(range, bounds, bounds[1:]), strict=True))
    return File(system, path, name, size, footer, schema, leaves, contents, f"{contents} {written}")


def common_schema(files: list[File], columns: Sequence[str] | None) -> pa.Schema:
    """Return the columns to read, as the first file has them. The others must have the same, in any order."""
    first = files[0]
    names = first.schema.names if columns is None else columns
    for file in files:
        schema = file.schema
        for name in dict.fromkeys([*names, *(schema.names if columns is None else ())]):
            for each in (first, file):
                if (count := len(each.schema.get_all_field_indices(name))) != 1:
                    raise ValueError(
                        f"{each.name} has {count or 'no'} column{'s' * (count > 1)} {name!r}; its columns are "
                        f"{each.schema.names}. Let columns= name only those that every file has once."
                    )
            if _spelled(kind := schema.field(name).type) != _spelled(wanted := first.schema.field(name).type):
                raise ValueError(
                    f"{file.name} holds {kind} in the column {name!r}, but {first.name} holds {wanted}. "
                    "Write them alike, or leave the column out with columns=."
                )
    return pa.schema([first.schema.field(name).with_nullable(True) for name in names])


def _spelled(kind: pa.DataType) -> str:
    """Spell a type without what differs between writers of the same values."""
    if pa.types.is_dictionary(kind):
        return _spelled(kind.value_type)
    return re.sub(r"(?<=list<)\w+: |large_|_view| not null", "", str(kind))
