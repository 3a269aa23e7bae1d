import gzip
import logging

import pytest

from batchloom import Ragged, TableSource


@pytest.fixture(autouse=True)
def _empty_folder_and_full_log(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    caplog.set_level(logging.INFO, logger="batchloom")


@pytest.fixture
def write(tmp_path):
    """Write text byte for byte, gzipped if the name says so."""

    def write(text, name="my.csv", encoding="utf-8"):
        data = text.encode(encoding)
        (tmp_path / name).write_bytes(gzip.compress(data) if name.lower().endswith(".gz") else data)
        return tmp_path / name

    return write


@pytest.fixture
def uncut(write):
    """Make a source whose only split is the whole of a text."""

    def uncut(text, name="my.csv", /, **options):
        options = {"target": "kind", "val_fraction": 0, "test_fraction": 0, **options}
        return TableSource(write(text, name, options.get("encoding", "utf-8")), **options)

    return uncut


@pytest.fixture(scope="session")
def plain():
    """Turn a source's splits into lists, which compare with ==."""

    def rows(column):
        return [row.tolist() for row in column] if isinstance(column, Ragged) else column.tolist()

    return lambda source: {
        split: {name: rows(column) for name, column in columns.items()} for split, columns in source.splits().items()
    }


@pytest.fixture(scope="session")
def labels():
    """Give the targets of a split by their names."""
    return lambda source, split="train": [source.schema().labels[n] for n in source.splits()[split]["target"]]
