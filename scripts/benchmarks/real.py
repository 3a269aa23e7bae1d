"""Workloads on real data: graph batches, and whole epochs of a Trainer."""

import logging
import os
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import lightning
import numpy as np
import torch
from race import Race, Settings, each_once, require
from sequences import pad_and_label
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import batchloom as bl


class MissingDataError(Exception):
    pass


def public(name: str) -> Path:
    if not os.environ.get("BATCHLOOM_TEST_DATA"):
        raise MissingDataError(f"BATCHLOOM_TEST_DATA does not name a folder with {name}")
    return Path(os.environ["BATCHLOOM_TEST_DATA"]) / name


def graphs(settings: Settings) -> Race:
    from torch_geometric.data import Batch, Data
    from torch_geometric.loader import DataLoader as GraphLoader

    stored, count = np.load(public("aqsoldb/graphs.npz")), settings.rows(9_980)
    nodes, edges = (np.append(0, stored[name].cumsum()) for name in ("num_nodes", "num_edges"))
    features = np.stack([stored[name] for name in ("z", "aromatic", "num_h")], 1).astype(np.float32)
    columns = {
        "x": bl.Ragged(features, nodes)[:count],
        "edge_index": bl.Ragged(stored["edges"].astype(np.int64), edges)[:count],
        "edge_attr": bl.Ragged(stored["bond"].astype(np.int64), edges)[:count],
        "y": torch.arange(len(nodes) - 1)[:count],  # the row number, so that a batch can be checked
    }
    listed = [
        Data(**{**graph, "edge_index": graph["edge_index"].T.contiguous(), "y": graph["y"][None]})
        for graph in bl.Rows(columns)
    ]
    ours = bl.TensorLoader(columns, bl.StandardBatches(128), shuffle=True, collate=bl.Graphs())
    theirs = GraphLoader(listed, 128, shuffle=True)

    def check(batches: Iterable[Any]) -> None:
        seen = []
        for batch in batches:
            seen.append(batch["y"].numpy())
            expected = Batch.from_data_list([listed[row] for row in seen[-1]])
            require(all(torch.equal(batch[name], expected[name]) for name in [*columns, "batch", "ptr"]), "values")
        each_once(seen, len(listed))

    return Race("PyG DataLoader", {"TensorLoader": lambda: ours, "PyG DataLoader": lambda: theirs}, check)


class Classifier(lightning.LightningModule):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network, self.rows = network, 0

    def training_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> Tensor:
        self.rows += len(batch[1])
        return nn.functional.cross_entropy(self.network(batch[0]), batch[1])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), fused=True)


class Words(nn.Module):
    def __init__(self, words: int, classes: int) -> None:
        super().__init__()
        self.embed, self.mix, self.out = (
            nn.Embedding(words, 128, 0),
            nn.Conv1d(128, 128, 3, padding=1),
            nn.Linear(128, classes),
        )

    def forward(self, tokens: Tensor) -> Tensor:
        return self.out((self.mix(self.embed(tokens).mT).relu() * (tokens > 0)[:, None]).amax(2))


def _training(settings: Settings, rows: int, network: Callable[[], nn.Module], feeds: dict[str, Any]) -> Race:
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    logging.getLogger("lightning.pytorch.utilities.rank_zero").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="lightning")

    def epoch(feed: Any) -> Callable[[], list[int]]:
        def fit() -> list[int]:
            off = dict.fromkeys(
                ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
            )
            model = Classifier(network())
            lightning.Trainer(max_epochs=1, accelerator=settings.device.type, devices=1, **off).fit(model, feed)
            return [model.rows]

        return fit

    contenders = {name: epoch(feed) for name, feed in feeds.items()}
    return Race("DataLoader", contenders, lambda seen: require(seen == [rows], "rows are missing or repeated"))


def portal(settings: Settings) -> Race:
    source = bl.TableSource()
    train, count = source.splits()["train"], settings.rows(100_000)
    codes = [nn.functional.one_hot(column) for column in torch.as_tensor(train["categorical"]).T]
    data = torch.cat([torch.as_tensor(train["numeric"]), *codes], 1)[:count], torch.as_tensor(train["target"])[:count]
    pin, classes = settings.device.type != "cpu", len(source.schema().labels)
    feeds = {
        "TensorDataModule": bl.TensorDataModule(data, batch_size=256, on_device=pin),
        "DataLoader": DataLoader(TensorDataset(*data), 256, shuffle=True, pin_memory=pin),
    }

    def network() -> nn.Module:
        return nn.Sequential(nn.Linear(data[0].shape[1], 128), nn.ReLU(), nn.Linear(128, classes))

    return _training(settings, len(data[1]), network, feeds)


def banking77(settings: Settings) -> Race:
    source = bl.TableSource(path=public("banking77/train.csv"), text="text", target="category")
    train, count = source.splits()["train"], settings.rows(10_000)
    tokens = next(column for column in train.values() if isinstance(column, bl.Ragged))[:count]
    data, pin = (tokens, torch.as_tensor(train["target"])[:count]), settings.device.type != "cpu"
    samples = [(row, int(label)) for row, label in bl.Rows(data)]
    feeds = {
        "TensorDataModule, LengthBuckets": bl.TensorDataModule(data, sampler=bl.LengthBuckets(64), on_device=pin),
        "TensorDataModule": bl.TensorDataModule(data, batch_size=64, on_device=pin),
        "DataLoader": DataLoader(samples, 64, shuffle=True, collate_fn=pad_and_label, pin_memory=pin),
    }
    words, classes = int(tokens.values.max()) + 1, len(source.schema().labels)
    return _training(settings, len(samples), lambda: Words(words, classes), feeds)
