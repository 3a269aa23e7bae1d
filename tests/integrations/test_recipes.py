"""docs/recipes.md under a Trainer. What needs two ranks is in on_two_ranks.py."""

import pytest
from integrations import page
from training import Model, SaveEverywhere, fit

import batchloom as bl


class Levels(Model):
    def training_step(self, batch, batch_idx):
        self.steps.append((self.current_epoch, set(batch["level"].tolist())))
        return self.linear.weight.sum()


@pytest.mark.filterwarnings("ignore:.*max number of worker")
def test_persistent_workers_know_the_epoch_also_after_a_resume(tmp_path):
    names = page.names_of("class Readable", "class Curriculum", "class TellEpoch")

    def steps(path=None, *callbacks):
        data = bl.DatasetDataModule(names["Curriculum"](), batch_size=4, num_workers=2, persistent_workers=True)
        return fit(data, Levels(), path, max_epochs=3, callbacks=[names["TellEpoch"](), *callbacks]).steps

    expected = [(epoch, {epoch}) for epoch in range(3) for _ in range(3)]
    assert steps(None, SaveEverywhere(tmp_path)) == expected
    for name, done in [("2-step", 3), ("3-epoch", 3), ("4-step", 4)]:
        assert steps(tmp_path / f"{name}.ckpt") == expected[done:]
