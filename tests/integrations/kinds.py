"""The same sixty rows, behind each kind of loader."""

from shards import shard_files

import batchloom as bl

KINDS = ["columns", "workers", "shards"]
TABLE = shard_files.table(range(60)).select(["row", "input_ids"])


def new_loader(kind, folder, **options):
    strategy, options = bl.TokenBudget(150), {"shuffle": True, **options}
    if kind == "workers":
        return bl.DatasetLoader(TABLE.to_pylist(), strategy, num_workers=1, persistent_workers=True, **options)
    if kind == "columns":
        return bl.TensorLoader(TABLE, strategy, prefetch=2, **options)
    if not folder.exists():
        shard_files.write(folder, TABLE, files=2)
    return bl.TensorLoader(bl.Shards(folder, window_mb=0.0012), strategy, **options)
