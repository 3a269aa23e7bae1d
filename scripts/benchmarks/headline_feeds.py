"""The contenders of the headline benchmark: ways from a tokenized dataset to a Trainer's batches.

All take about as many optimizer steps as the recipe's rows a step come to, so that one learning rate suits them all.
Those that only lay out a batch in another way get the very batches of the usual set-up.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import datasets
import numpy as np
import pyarrow.compute
import transformers
from headline_tasks import PAD, Recipe, Weight
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler
from transformers.trainer_pt_utils import LengthGroupedSampler

import batchloom as bl


class Given(NamedTuple):
    dataset: datasets.Dataset
    recipe: Recipe
    collator: Callable[[list[Any]], Any]  # transformers' own, which pads
    on_gpu: bool
    workers: int
    seed: int


class Feed(NamedTuple):
    batches: Any  # a DataLoader or a DataModule
    weight: Weight | None = None
    accumulate: int = 1
    folds_model: bool = False


def padding_collator(task: str, tokenizer: Any) -> Callable[[list[Any]], Any]:
    if task != "causal":
        return transformers.DataCollatorWithPadding(tokenizer)
    return transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)


def _lengths(given: Given) -> np.ndarray:
    return pyarrow.compute.list_value_length(given.dataset.data["input_ids"]).to_numpy()


def _packs(given: Given) -> tuple[int, int]:
    """Return the length and number of a step's packs. Attention costs least in the shortest that hold every row."""
    lengths = _lengths(given)
    step_tokens = given.recipe.step_rows * lengths.mean()
    count = max(1, int(step_tokens // lengths.max()))
    return max(math.ceil(step_tokens / count), int(lengths.max())), count


def _loader(given: Given, dataset: datasets.Dataset, batch_size: int, **options: Any) -> DataLoader[Any]:
    if given.workers:
        options |= {"num_workers": given.workers, "persistent_workers": True, "multiprocessing_context": "fork"}
    return DataLoader(dataset, batch_size, pin_memory=given.on_gpu, **options)


def _shuffle(given: Given) -> DistributedSampler[Any]:
    """Return torch's shuffle by seed and epoch. That of `shuffle=True` depends on what dropout has drawn."""
    return DistributedSampler(given.dataset, num_replicas=1, rank=0, seed=1000 * given.seed)  # it adds the epoch


def _shuffled(given: Given, collate: Callable[[list[Any]], Any]) -> DataLoader[Any]:
    return _loader(given, given.dataset, given.recipe.step_rows, sampler=_shuffle(given), collate_fn=collate)


def usual(given: Given) -> Feed:
    return Feed(_shuffled(given, given.collator))


def flattening(given: Given) -> Feed:
    return Feed(_shuffled(given, transformers.DataCollatorWithFlattening()))


def folding_collate(given: Given) -> Feed:
    return Feed(_shuffled(given, bl.CausalLM(fold=True)))


def folding_model(given: Given) -> Feed:
    return usual(given)._replace(folds_model=True)


def folding_model_and_gather(given: Given) -> Feed:
    batches = BatchSampler(_shuffle(given), given.recipe.step_rows, drop_last=False)
    return Feed(_ours(given, batches).batches, folds_model=True)


def length_grouping(given: Given) -> Feed:
    """With ready lengths, and with every token weighing the same, which transformers' Trainer would not see to."""
    lengths, rows = _lengths(given), given.recipe.step_rows
    sampler = LengthGroupedSampler(rows, lengths=lengths.tolist())
    loader = _loader(given, given.dataset, rows, sampler=sampler, collate_fn=given.collator)
    if given.recipe.task == "encoder":
        return Feed(loader)
    mean = float(rows * (lengths.mean() - 1))
    return Feed(loader, lambda batch, _: (batch["labels"][:, 1:] != -100).sum() / mean)


def trl_packing(given: Given) -> Feed:
    """Best fit over the whole dataset at once. The packs stay apart: as one line they would cost sdpa far more."""
    from trl import pack_dataset
    from trl.trainer.sft_trainer import DataCollatorForLanguageModeling

    length, count = _packs(given)
    packed = pack_dataset(given.dataset, length, "bfd", {"batch_size": None, "keep_in_memory": True})
    return Feed(_loader(given, packed, count, shuffle=True, collate_fn=DataCollatorForLanguageModeling(PAD)))


def _ours(given: Given, strategy: Any, accumulate: int = 1) -> Feed:
    causal = given.recipe.task == "causal"
    collate = bl.CausalLM() if causal else bl.Pad(dtype="int64", mask="attention_mask")
    data = bl.TensorDataModule(given.dataset, sampler=strategy, collate=collate, pin_memory=given.on_gpu)
    by = "labels" if causal else "rows"
    return Feed(data, lambda _, batch_idx: data.loss_weight(batch_idx, by, across="epoch"), accumulate)


def packing(given: Given) -> Feed:
    length, count = _packs(given)
    return _ours(given, bl.Packing(length, batch_size=count))


def token_budget(given: Given) -> Feed:
    lengths = _lengths(given)
    step_tokens = round(1.1 * given.recipe.step_rows * lengths.mean())  # a tenth goes to padding and short batches
    return _ours(given, bl.TokenBudget(max(step_tokens, int(lengths.max()))))


def global_batches(given: Given) -> Feed:
    return _ours(given, bl.GlobalBatches(given.recipe.step_rows), accumulate=3)


USUAL = "DataLoader and padding collator"
_FOLDED_MODEL = {USUAL: usual, "batchloom fold_padding": folding_model}
_REGROUPED = {
    "transformers' length grouping": length_grouping,
    "batchloom GlobalBatches": global_batches,
    "batchloom TokenBudget": token_budget,
}
CONTENDERS: dict[str, dict[str, Callable[[Given], Feed]]] = {
    "causal": {
        **_FOLDED_MODEL,
        "batchloom CausalLM(fold=True)": folding_collate,
        "transformers' flattening collator": flattening,
        **_REGROUPED,
        "TRL's packing": trl_packing,
        "batchloom Packing": packing,
    },
    "encoder": {**_FOLDED_MODEL, "batchloom fold_padding and TensorDataModule": folding_model_and_gather, **_REGROUPED},
    "pretrained": _FOLDED_MODEL,
}
