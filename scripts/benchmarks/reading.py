"""From a table file to fitted columns."""

from collections.abc import Iterable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd
from race import Race, Settings, require

import batchloom as bl


def wide_table(settings: Settings, columns: int = 784) -> Race:
    """Numbers of four decimals, and a label. pandas only reads them; we also split, standardise and describe them."""
    rng, rows, folder = np.random.default_rng(0), settings.rows(2000), TemporaryDirectory()
    numbers = rng.normal(size=(rows, columns)).round(4)
    names = [f"x{number}" for number in range(columns)]

    def path() -> Path:  # Holding the folder, this keeps it until the race is over.
        return Path(folder.name, "wide.csv")

    table = pd.concat([pd.DataFrame(numbers, columns=names), pd.Series(rng.choice(["a", "b"], rows), name="y")], axis=1)
    table.to_csv(path(), index=False)

    def fitted(**roles: Any) -> list[Any]:
        source = bl.TableSource(path(), target="y", **roles)
        return [source.splits(), source.schema(), source]

    def check(result: Iterable[Any]) -> None:
        *_, last = result
        if isinstance(last, pd.DataFrame):
            found = last[names].to_numpy()
        else:
            scaling = last.state_dict()["inputs"]["numeric"]
            found = np.concatenate([split["numeric"] for split in last.splits().values()])
            found = found * scaling["scale"] + scaling["mean"]
        require(np.allclose(np.sort(found, axis=0), np.sort(numbers, axis=0), atol=1e-5), "values")

    contenders = {
        "TableSource, named columns": lambda: fitted(numeric=names),
        "TableSource, rest=True": lambda: fitted(rest=True),
        "pandas": lambda: [pd.read_csv(path())],
    }
    return Race("pandas", contenders, check)
