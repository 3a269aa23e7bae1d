"""Forecast a week of each shop's sales, on generated data that is split by time. Run: python examples/forecast.py"""

import lightning
import numpy as np
import torch

import batchloom as bl

PAST, FUTURE, DAYS = 28, 7, 200
FIRST_TEST_DAY = 160


def sales_table(shops: int = 30) -> dict[str, np.ndarray]:
    """One row for each shop and day since it opened. Sales have a weekly rhythm, and noise."""
    rng = np.random.default_rng(0)
    day, shop = np.nonzero(np.arange(DAYS)[:, None] >= rng.integers(0, 100, shops))
    rhythm = 1 + 0.4 * np.sin(2 * np.pi * (day + shop) / 7) + rng.normal(0, 0.05, len(day))
    return {"shop": shop, "day": day, "sales": (rng.uniform(20, 200, shops)[shop] * rhythm).astype(np.float32)}


def splits(table: dict[str, np.ndarray]) -> tuple[dict, dict]:
    """Training sees no day of the test period. A test window may look back before it, but forecasts only within it."""
    shops = bl.group_rows(table, "shop", order="day")
    windows = {name: bl.Windows(shops[name], PAST + FUTURE) for name in ("day", "sales")}
    days, where = shops["day"], windows["day"]
    firsts = days.offsets[where.series] + torch.from_numpy(where.starts)
    first_forecast, last_forecast = days.values[firsts + PAST], days.values[firsts + PAST + FUTURE - 1]
    train, test = last_forecast < FIRST_TEST_DAY, first_forecast >= FIRST_TEST_DAY
    return bl.take_rows(windows, train), bl.take_rows(windows, test)


class Forecast(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.linear = torch.nn.Linear(PAST, FUTURE)

    def error(self, batch: dict) -> torch.Tensor:
        """Each window is scaled by its own past. A shop's mean over all days would leak the test period."""
        past, future = batch["sales"].split([PAST, FUTURE], dim=1)
        level = past.mean(1, keepdim=True)
        return (self.linear(past / level - 1) - (future / level - 1)).abs().mean()

    def training_step(self, batch: dict, batch_idx: int) -> torch.Tensor:
        return self.error(batch)

    def test_step(self, batch: dict, batch_idx: int) -> None:
        self.log("relative_error", self.error(batch), batch_size=len(batch["sales"]))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), 0.01)


def main() -> float:
    lightning.seed_everything(0)
    train, test = splits(sales_table())
    data = bl.TensorDataModule(train, test=test, batch_size=64)
    model, trainer = Forecast(), lightning.Trainer(max_epochs=4, devices=1, logger=False, enable_checkpointing=False)
    trainer.fit(model, data)
    return trainer.test(model, data)[0]["relative_error"]


if __name__ == "__main__":
    main()
