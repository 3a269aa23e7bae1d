"""Recommend each user's next item, from a generated click log. Run: python examples/next_item.py"""

import lightning
import numpy as np
import torch

import batchloom as bl

ITEMS, HISTORY = 40, 8  # items count from 1, as 0 is padding


def click_log(users: int = 300) -> dict[str, np.ndarray]:
    """One row a click, in no order. Four times in five, a user goes on to the item with the next number."""
    rng = np.random.default_rng(0)
    user = np.arange(users).repeat(rng.integers(3, 30, users))
    jumps = np.where(rng.random(len(user)) < 0.8, 1, rng.integers(ITEMS, size=len(user)))
    log = {"user": np.char.add("user ", user.astype(str)), "item": 1 + jumps.cumsum() % ITEMS}
    mixed = rng.permutation(len(user))
    return {name: column[mixed] for name, column in log.items()} | {"time": mixed}


def splits(log: dict[str, np.ndarray]) -> tuple[dict, dict]:
    """A row is a history with the next item at its end. Each user's last click is held out."""
    users = bl.group_rows(log, "user", order="time")
    windows = bl.Windows(users["item"], HISTORY + 1, min_size=2)
    is_last = np.append(np.diff(windows.series) > 0, True)
    rows = {"items": windows, "user": bl.take_rows(users["user"], windows.series)}
    return bl.take_rows(rows, ~is_last), bl.take_rows(rows, is_last)


class NextItem(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.embed = torch.nn.Embedding(ITEMS + 1, 32, padding_idx=0)
        self.read = torch.nn.GRU(32, 32, batch_first=True)
        self.score = torch.nn.Linear(32, ITEMS + 1)

    def forward(self, history: torch.Tensor) -> torch.Tensor:
        return self.score(self.read(self.embed(history))[0][:, -1])

    def training_step(self, batch: dict, batch_idx: int) -> torch.Tensor:
        return torch.nn.functional.cross_entropy(self(batch["items"][:, :-1]), batch["items"][:, -1])

    def test_step(self, batch: dict, batch_idx: int) -> None:
        hits = self(batch["items"][:, :-1]).argmax(1) == batch["items"][:, -1]
        self.log("hit_rate", hits.float().mean(), batch_size=len(hits))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), 0.02)


def main() -> float:
    lightning.seed_everything(0)
    train, test = splits(click_log())
    # Padded on the left, every row has its next item in the last place.
    data = bl.TensorDataModule(train, test=test, batch_size=64, collate=bl.Pad(side="left"))
    model, trainer = NextItem(), lightning.Trainer(max_epochs=2, devices=1, logger=False, enable_checkpointing=False)
    trainer.fit(model, data)
    return trainer.test(model, data)[0]["hit_rate"]


if __name__ == "__main__":
    main()
