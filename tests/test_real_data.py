"""Users' own models on public data."""

import gzip
import json
from collections import Counter, defaultdict

import lightning
import numpy as np
import torch
import torchmetrics
from torch import nn
from training import fit

import batchloom as bl


class Tagger(lightning.LightningModule):
    def __init__(self, features, tags):
        super().__init__()
        self.embed = nn.Embedding(features, 32, padding_idx=0)
        nn.init.normal_(self.embed.weight[1:], std=0.1)
        self.mix = nn.Sequential(nn.Conv1d(32, 64, 3, padding=1), nn.ReLU(), nn.Conv1d(64, tags, 1))
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=tags, ignore_index=-100)

    def forward(self, batch):
        return self.mix(self.embed(batch["words"]).sum(2).mT)

    def training_step(self, batch, batch_idx):
        assert batch["tags"].numel() <= 1024
        return nn.functional.cross_entropy(self(batch), batch["tags"])

    def test_step(self, batch, batch_idx):
        self.accuracy.update(self(batch), batch["tags"])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01, fused=True)


def test_a_token_budget_with_padded_labels_tags_ewt_better_than_its_baseline(public_data):
    train, test = (
        [json.loads(line) for line in gzip.decompress((public_data / f"ewt/{name}.jsonl.gz").read_bytes()).splitlines()]
        for name in ("train", "test")
    )
    seen = defaultdict(Counter)
    for sentence in train:
        for word, tag in zip(sentence["tokens"], sentence["upos"], strict=True):
            seen[word][tag] += 1
    pairs = [pair for sentence in test for pair in zip(sentence["tokens"], sentence["upos"], strict=True)]
    baseline = np.mean([(seen[word].most_common(1)[0][0] if word in seen else "NOUN") == tag for word, tag in pairs])

    def features(word):
        return word.lower(), f"ends {word[-3:]}", f"case {word[0].isupper()} {word[0].isdigit()}"

    ids = {name: number for number, name in enumerate(sorted({name for word in seen for name in features(word)}), 1)}
    tags = sorted({tag for counts in seen.values() for tag in counts})

    def encoded(sentences):
        words = ([[ids.get(name, 0) for name in features(word)] for word in each["tokens"]] for each in sentences)
        labels = ([tags.index(tag) for tag in each["upos"]] for each in sentences)
        return {"words": bl.Ragged.from_sequences(words), "tags": bl.Ragged.from_sequences(labels)}

    torch.manual_seed(0)
    collate = bl.Group({"words": bl.Pad(), "tags": bl.Pad(-100)})
    data = bl.TensorDataModule(encoded(train), test=encoded(test), sampler=bl.TokenBudget(1024), collate=collate)
    model = fit(data, Tagger(len(ids) + 1, len(tags)), max_epochs=1)
    model.trainer.test(model, datamodule=data, verbose=False)
    assert model.accuracy.compute() > max(baseline, 0.86)


class Solubility(lightning.LightningModule):
    """A network over whole adjacency matrices, which only batches of one graph size can stack."""

    def __init__(self):
        super().__init__()
        self.embed, self.mix = nn.Embedding(120 * 8, 32), nn.Linear(64, 32)
        self.out = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 1))
        self.error = torchmetrics.MeanSquaredError(squared=False)

    def forward(self, batch):
        atoms = self.embed(batch["atoms"])
        atoms = self.mix(torch.cat([atoms, batch["bonds"].float() @ atoms], 2)).relu()
        return self.out(torch.cat([atoms.mean(1), atoms.sum(1).log1p()], 1))[:, 0]

    def training_step(self, batch, batch_idx):
        return (self(batch) - batch["y"]).square().sum() / 64

    def test_step(self, batch, batch_idx):
        self.error.update(self(batch), batch["y"])

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), 0.005, fused=True)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.6)]


def test_same_size_batches_fit_aqsoldb(public_data):
    stored = dict(np.load(public_data / "aqsoldb" / "graphs.npz"))
    kinds = stored["z"].astype(np.int64) * 8 + stored["aromatic"] * 4 + stored["num_h"].clip(0, 3)
    atoms, edges = (
        np.split(kinds, stored["num_nodes"].cumsum()),
        np.split(stored["edges"], stored["num_edges"].cumsum()),
    )
    graphs = []
    for row in np.random.default_rng(0).permutation(len(stored["y"])):
        bonds = np.zeros((len(atoms[row]),) * 2, dtype=bool)
        bonds[tuple(edges[row].T)] = True
        graphs.append({"atoms": atoms[row], "bonds": bonds | bonds.T, "y": np.float32(stored["y"][row])})

    torch.manual_seed(0)
    data = bl.DatasetDataModule(
        graphs[1000:], test=graphs[:1000], sampler=bl.KeyBuckets(64, key="atoms"), collate=bl.Stack()
    )
    model = fit(data, Solubility(), max_epochs=4)
    model.trainer.test(model, datamodule=data, verbose=False)
    assert model.error.compute() < 1.5
