import warnings

import pytest
import torch

import batchloom as bl


def table(path, rows=200, **options):
    path.write_text("size,kind\n" + "".join(f"{row},{'ab'[row % 10 == 0]}\n" for row in range(rows)))
    return bl.SourceDataModule(bl.TableSource(path, numeric="size", target="kind"), batch_size=20, **options)


def test_balanced_weights_even_the_classes(tmp_path):
    data = table(tmp_path / "a.csv", 2000, weights="balanced")
    assert bl.cat(data.train_dataloader())["target"].float().mean() == pytest.approx(0.5, abs=0.05)
    with pytest.raises(ValueError, match="balanced"):
        table(tmp_path / "a.csv", weights="equal")


def test_the_same_rows_load_without_a_warning(tmp_path):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        table(tmp_path / "b.csv").load_state_dict(table(tmp_path / "a.csv").state_dict())


def test_a_grown_file_takes_the_stored_preprocessing_and_warns_of_its_new_split(tmp_path):
    old, grown = table(tmp_path / "a.csv"), table(tmp_path / "b.csv", 300)
    grown.predict = own = torch.ones(3)
    with pytest.warns(UserWarning, match="split afresh"):
        grown.load_state_dict(old.state_dict())
    assert grown.predict is own

    def smallest(data):
        return min(split["numeric"].min() for split in (data.train, data.val, data.test))

    assert smallest(grown) == smallest(old)


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.int16, torch.int32])
def test_a_narrow_target_reaches_the_loss_as_int64(tmp_path, dtype):
    columns = {"x": torch.zeros(4, 1), "target": torch.tensor([0, 1, 1, 1]).to(dtype)}
    bl.save_columns(tmp_path / "train", columns)

    class Own(bl.Source):
        def splits(self):
            return {"train": columns}

    for source in (Own(), bl.StoreSource(tmp_path)):
        (batch,) = bl.SourceDataModule(source, batch_size=4).train_dataloader()
        assert (batch["target"].dtype, sorted(batch["target"].tolist())) == (torch.int64, [0, 1, 1, 1])
        assert len(bl.SourceDataModule(source, batch_size=4, weights="balanced").train_dataloader()) == 1
