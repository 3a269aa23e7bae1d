"""`prefetch` changes nothing but the time at which batches are made."""

import pickle
import threading
from itertools import islice

import pytest
import torch
from columns.plain import assert_same
from training import STRATEGIES, Model, SaveEverywhere, columns, fit, trainer

import batchloom as bl
from batchloom.loaders.transfer import to_device


def threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("batchloom")]


@pytest.fixture(autouse=True)
def no_thread_is_left():
    yield
    assert not threads()


def loader(sampler=STRATEGIES["length_buckets"], **options):
    return bl.TensorLoader(columns(40), sampler, shuffle=True, **options)


@pytest.mark.parametrize("prefetch", [1, 100])
@pytest.mark.parametrize("name", STRATEGIES)
def test_batches_and_places_are_the_same(name, prefetch):
    def run(each):
        return [(batch, each.state_dict()) for _ in range(2) for batch in each]

    assert_same(run(loader(STRATEGIES[name], prefetch=prefetch)), run(loader(STRATEGIES[name])))


def test_a_thread_lives_only_while_a_pass_does():
    ahead = loader(prefetch=2)
    batches = iter(ahead)
    assert not threads()
    next(batches)
    assert len(threads()) == 1
    assert_same(list(pickle.loads(pickle.dumps(ahead))), list(ahead))
    del batches
    assert not threads()


def test_an_error_in_the_thread_reaches_the_loop():
    column = bl.Ragged.from_sequences([[1, 2]] * 8)
    ahead = bl.TensorLoader(column, bl.StandardBatches(2), prefetch=2)
    column.offsets[-1] = 10**9
    with pytest.raises((ValueError, IndexError)) as caught:
        list(ahead)
    assert any(frame.name == "_make" for frame in caught.traceback)


def test_an_error_in_a_transform_ends_the_thread():
    with pytest.raises(ZeroDivisionError) as caught:
        list(loader(prefetch=2, transform=lambda batch: 1 / 0))
    assert caught.traceback and not threads()


def test_a_trainer_trains_and_resumes_the_same(tmp_path):
    def run(prefetch, path=None, *callbacks):
        data = bl.TensorDataModule(columns(11), columns(9), batch_size=4, prefetch=prefetch)
        callbacks = [bl.SeedEachStep(), *callbacks]
        return fit(data, Model(dropout=0.5), path, max_epochs=2, callbacks=callbacks, limit_val_batches=1)

    saver = SaveEverywhere(tmp_path)
    assert run(3, None, saver).weights() == run(0).weights()
    assert run(0, saver.saved[1][0]).weights() == run(3, saver.saved[1][0]).weights() == run(0).weights()


def test_a_failing_step_leaves_no_thread():
    class Failing(Model):
        def training_step(self, batch, batch_idx):
            raise InterruptedError

    with pytest.raises(InterruptedError) as caught:
        fit(bl.TensorDataModule(columns(), batch_size=2, prefetch=2), Failing(), max_epochs=1)
    assert caught.traceback and not threads()


def test_a_pass_goes_on_whole_after_a_teardown():
    data = bl.TensorDataModule(val=torch.arange(9), batch_size=1, prefetch=2)
    batches = iter(data.val_dataloader())
    head = list(islice(batches, 2))
    data.teardown("validate")
    assert not threads()
    assert torch.cat([*head, *batches]).tolist() == list(range(9))


def test_a_collate_of_the_users_stays_in_the_loops_thread():
    def collate(samples):
        return torch.rand(1), len(threads())

    with pytest.warns(UserWarning, match="prefetch has no effect"):
        assert_same(list(loader(collate=collate, prefetch=2)), list(loader(collate=collate)))


def test_bad_options_are_refused():
    with pytest.raises(ValueError, match="prefetch must be at least 0"):
        bl.TensorDataModule(prefetch=-1, batch_size=1)
    with pytest.raises(ValueError, match="is trained"):
        bl.TensorLoader(torch.ones(3, requires_grad=True), bl.StandardBatches(1), prefetch=1)


@pytest.mark.parametrize("pin_memory", [False, True], ids=["gathered there", "copied"])
@pytest.mark.parametrize("collate", [bl.Pad(), bl.Flat(), bl.Pack(600), bl.Jagged()], ids=repr)
def test_batches_from_the_side_stream_are_whole_while_the_device_is_busy(device, pin_memory, collate):
    sizes = torch.randint(100, 600, (400,), generator=torch.Generator().manual_seed(0))
    width = 64 if device.type == "cuda" else 1  # only a real copy takes time, in which it could be overtaken
    column = bl.Ragged.from_sequences([torch.full((size, width), float(row)) for row, size in enumerate(sizes)])

    def sums(**options):
        found = []
        for batch in bl.TensorLoader({"x": column}, bl.StandardBatches(8), shuffle=True, collate=collate, **options):
            x = to_device(batch, device)["x"]
            if device.type == "cuda":  # the host runs ahead, and frees each batch before the device has read it
                torch.cuda._sleep(2_000_000)
            values = x.values if isinstance(x, bl.FlatBatch) else x.values() if x.is_nested else x
            found.append(values.double().sum())
        return torch.stack(found).tolist()

    with torch.Stream():
        assert sums(device=device, pin_memory=pin_memory, prefetch=3) == sums()


@pytest.mark.parametrize("hook", [False, True])
def test_a_datamodule_copies_ahead_unless_a_hook_wants_the_host_batch(device, hook):
    class Hooked(bl.TensorDataModule):
        def on_before_batch_transfer(self, batch, dataloader_idx):
            assert batch["x"].is_pinned()
            return batch

    class Looking(Model):
        def on_train_start(self):
            assert next(iter(self.trainer.train_dataloader))["x"].is_cpu == hook

    model, plain = Looking(), Model()
    data = (Hooked if hook else bl.TensorDataModule)(columns(), columns(5), batch_size=4, prefetch=2)
    trainer(accelerator="gpu", devices=1, max_epochs=2).fit(model, datamodule=data)
    fit(bl.TensorDataModule(columns(), columns(5), batch_size=4), plain, accelerator="gpu", devices=1, max_epochs=2)
    assert (model.events, model.weights()) == (plain.events, plain.weights())
