"""The examples that go from a long table to a trained model."""

import runpy
from pathlib import Path

import numpy as np

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_the_recommender_learns_without_any_users_last_click(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    example = runpy.run_path(str(EXAMPLES / "next_item.py"))
    log = example["click_log"]()
    train, test = example["splits"](log | {"item": log["time"]})  # so that each click can be told from the others
    last = {user: log["time"][log["user"] == user].max() for user in set(log["user"])}
    assert dict(zip(test["user"], (row[-1] for row in test["items"].tolist()), strict=True)) == last
    assert not {click for row in train["items"].tolist() for click in row} & set(last.values())
    assert len(train["items"]) == len(log["user"]) - 2 * len(last)
    assert 0.7 < example["main"]() < 0.9  # four clicks in five can be foreseen


def test_the_forecast_learns_without_any_day_of_the_test_period(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    example = runpy.run_path(str(EXAMPLES / "forecast.py"))
    train, test = (np.array(split["day"].tolist()) for split in example["splits"](example["sales_table"]()))
    assert train.max() + 1 == example["FIRST_TEST_DAY"] == test[:, example["PAST"] :].min()
    assert (np.diff(train) == 1).all() and (np.diff(test) == 1).all()
    assert 0.035 < example["main"]() < 0.06  # the noise alone gives 0.04, and a flat forecast 0.25
