"""A click log as one row for each user."""

import os
from collections.abc import Iterable
from typing import Any

import numpy as np
from race import Race, Settings, require

import batchloom as bl

PEER = "polars, group_by().agg()"


def groups(settings: Settings, strings: bool) -> Race:
    """The peer keeps no order of groups, which is its fastest way."""
    os.environ.setdefault("POLARS_MAX_THREADS", "1")
    import polars

    rows, rng = settings.rows(10_000_000), np.random.default_rng(0)
    users = rng.integers(0, rows // 50, rows)
    log = polars.DataFrame({"user": users, "item": rng.integers(0, 50_000, rows), "row": np.arange(rows)})
    log = log.with_columns(polars.format("user {}", "user").alias("user")) if strings else log
    ids, items = log["user"].to_numpy(), log["item"].to_numpy()

    def check(results: Iterable[Any]) -> str:
        [grouped] = map(bl.as_columns, results)
        [batch] = bl.TensorLoader(bl.as_columns(grouped, ["row", "item"]), bl.StandardBatches(rows), collate=bl.Flat())
        numbers, lengths = batch["row"].values.numpy(), batch["row"].cu_seqlens.diff().numpy()
        require(np.array_equal(np.sort(numbers), np.arange(rows)), "rows are missing or repeated")
        require(len(lengths) == len(np.unique(users)), "groups")
        require(np.array_equal(ids[numbers], np.asarray(grouped["user"]).repeat(lengths)), "ids")
        require(np.array_equal(items[numbers], batch["item"].values), "items")
        return f"polars on {polars.thread_pool_size()} thread(s)"

    contenders = {
        "group_rows": lambda: [bl.group_rows(log, "user")],
        PEER: lambda: [log.group_by("user").agg(polars.all())],
    }
    return Race(PEER, contenders, check)
