import csv
import re
import runpy

import numpy as np
import pytest

pytest.importorskip("transformers")


def write(path, rows, rng):
    """Each intent has a word of its own. A question has it among words that tell nothing."""
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["text", "category"])
        for row in range(rows):
            words = [f"é{row % 8}", *(f"w{each}" for each in rng.integers(9, size=rng.integers(2, 9)))]
            writer.writerow([",\n".join(rng.permutation(words)), f"intent {row % 8}"])


def test_it_learns_to_retrieve_and_only_random_batches_mislead(request, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    write(tmp_path / "train.csv", 160, rng)
    write(tmp_path / "test.csv", 48, rng)
    example = runpy.run_path(str(request.config.rootpath / "examples/embeddings.py"))
    example["main"]([str(tmp_path), "--batch-size", "8", "--seeds", "1"])
    found = re.findall(r"(\w+): accuracy ([\d.]+) .*misled (\d+)%", capsys.readouterr().out)
    (random, _, random_misled), (by_class, accuracy, misled) = found
    assert (random, by_class, misled) == ("StandardBatches", "ClassBatches", "0")
    assert float(accuracy) > 0.95 and int(random_misled) > 40
