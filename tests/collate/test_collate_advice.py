"""The cures that the collates' messages name are followed as they are written."""

import torch
from columns.advice import cases, first, follow

import batchloom as bl
from batchloom import CausalLM, Graphs, Group, Pack, Packing, Pad

ROWS, PADDED = [[1, 2], [3]], [[1, 2], [3, 0]]
RAGGED = bl.Ragged.from_sequences(ROWS)
IDS = [{"input_ids": row} for row in ROWS]
LABELLED = [{"input_ids": row, "labels": row} for row in ROWS]
MASKED = [{"input_ids": row, "attention_mask": [1] * len(row)} for row in ROWS]
TWO = [{"a": [1, 2], "b": [1]}, {"a": [3], "b": [2, 3]}]
EQUAL = [{"a": [1, 2], "b": [3]}]
MELS = [{"x": torch.ones(2, 1)}, {"x": torch.ones(2, 2)}]
FRAMES = {"x": bl.Ragged(torch.ones(3, 1), [0, 2, 3])}
GRAPH = {"x": [7, 7, 7], "edge_index": [[0, 2]]}
SHIFTED, LEFT = [[0, 3], [2, 5]], Pad(side="left")


def edges(graph, collate):
    return collate([graph, graph])["edge_index"]


def packed(collate, strategy, **options):
    return next(iter(bl.DatasetLoader(IDS, strategy, collate=collate, **options)))["input_ids"]


@cases(
    (
        "Put the data in a dict",
        lambda: Pad(mask="m")(ROWS),
        PADDED,
        lambda: Pad(mask="m")(IDS)["input_ids"],
        lambda: Pad(mask=None)(ROWS),
    ),
    (
        "names this field to None",
        lambda: Pack(3)(ROWS),
        [[1, 2, 3]],
        lambda: Pack(3, position_ids=None, segment_ids=None)(ROWS),
    ),
    (
        "Rename one",
        lambda: Pad(lengths="labels", val=0)(LABELLED),
        [2, 1],
        lambda: Pad(lengths="n", val=0)(LABELLED)["n"],
    ),
    (
        "a Group that gives each its own",
        lambda: Pad(lengths="n")(TWO),
        [1, 2],
        lambda: Group(a=Pad(lengths="n"), b=Pad(lengths="m"))(TWO)["m"],
    ),
    ("Give a list of samples", lambda: Pad()(IDS[0]), {"input_ids": [[1, 2]]}, lambda: Pad()([IDS[0]])),
    (
        "Name the sequences in a Group",
        lambda: Pad(round_to=3)(EQUAL),
        {"a": [[1, 2, 0]], "b": [[3]]},
        lambda: Group(a=Pad(round_to=3))(EQUAL),
    ),
    (
        "Leave it out, or give a Ragged",
        lambda: first({"x": torch.ones(1, 1)}, Pad(max_length=1)),
        {"x": [[1]]},
        lambda: first({"x": torch.ones(1, 1)}),
        lambda: first({"x": RAGGED[:1]}, Pad(max_length=1)),
    ),
    (
        "Fill it in all or none",
        lambda: Pad()([{"y": None}, {"y": 1}]),
        {"y": [0, 1]},
        lambda: Pad()([{"y": 0}, {"y": 1}]),
    ),
    ("such as 'float32'", lambda: Pad(dtype="f4"), PADDED, lambda: Pad(dtype="float32")(ROWS)),
    (
        "from -1 to 0",
        lambda: Pad(axis=-2)([torch.ones(1)]),
        [[1]],
        lambda: Pad(axis=-1)([torch.ones(1)]),
        lambda: Pad(axis=0)([torch.ones(1)]),
    ),
    (
        "from -2 to 1",
        lambda: bl.Append(batch_axis=-3)([[1]]),
        [[[1]]],
        lambda: bl.Append(batch_axis=-2)([[1]]),
        lambda: bl.Append(batch_axis=1)([[1]]),
    ),
    (
        r"Pad\(axis=-1\) for",
        lambda: Pad(lengths="n", round_to=2)(MELS),
        [1, 2],
        lambda: Pad(lengths="n", axis=-1)(MELS)["n"],
    ),
    (
        "If it is the first, give axis=0",
        lambda: Pad(lengths="n")(MELS),
        [2, 2],
        lambda: Pad(lengths="n", axis=0)(MELS)["n"],
    ),
    (
        "Give axis=0, or give this column",
        lambda: first(FRAMES, Pad(axis=-1)),
        {"x": [[[1], [1]], [[1], [0]]]},
        lambda: first(FRAMES, Pad(axis=0)),
        lambda: first(FRAMES, Group(x=Pad())),
    ),
    (
        r"Group\(labels=Pad\(val=-100\)\), or CausalLM",
        lambda: Pad()(LABELLED),
        [[1, 2], [3, -100]],
        lambda: Group(labels=Pad(val=-100))(LABELLED)["labels"],
        lambda: CausalLM()(LABELLED)["labels"],
    ),
    ("give val=0", lambda: Pad()(LABELLED), PADDED, lambda: Pad(val=0)(LABELLED)["labels"]),
    (
        r"Group\(input_ids=Pad\(val=9\)\)",
        lambda: Pad(9)(MASKED),
        {"input_ids": [[1, 2], [3, 9]], "attention_mask": [[1, 1], [1, 0]]},
        lambda: Group(input_ids=Pad(val=9))(MASKED),
    ),
    (
        "Add attention_mask=Pad",
        lambda: Group(input_ids=LEFT)(MASKED),
        [[1, 1], [0, 1]],
        lambda: Group(input_ids=LEFT, attention_mask=LEFT)(MASKED)["attention_mask"],
    ),
    (r"Use Pad\(\)", lambda: bl.collate_with_padding(IDS), {"input_ids": PADDED}, lambda: Pad()(IDS)),
    (
        "Use Pad instead, or",
        lambda: first(RAGGED, bl.Stack()),
        [3],
        lambda: first(RAGGED, Pad())[1, :1],
        lambda: first(RAGGED, bl.Stack(), bl.KeyBuckets(2))[0],
    ),
    (
        "Use Pad instead of Stack",
        lambda: first(ROWS, bl.Stack()),
        [3],
        lambda: first(ROWS, Pad())[1, :1],
        lambda: first(ROWS, bl.Stack(), bl.KeyBuckets(2))[0],
    ),
    (
        r"such as Pad\(\), or a function",
        lambda: first(ROWS, Pad),
        PADDED,
        lambda: first(ROWS, Pad()),
        lambda: first(ROWS, lambda rows: Pad()(rows)),
    ),
    (
        r"Group\(mapping\)",
        lambda: first(IDS, {"input_ids": Pad()}),
        {"input_ids": PADDED},
        lambda: first(IDS, Group({"input_ids": Pad()})),
    ),
    ("Give one per field", lambda: Group(Pad())([(1, 2)]), [[1], [2]], lambda: Group(Pad(), Pad())([(1, 2)])),
    (
        "by name needs named fields",
        lambda: Group(Pad())(IDS),
        {"input_ids": PADDED},
        lambda: Group(input_ids=Pad())(IDS),
    ),
    (
        "Give it one, or fold=True, or",
        lambda: Pack()(IDS),
        [[1, 2], [3, 0]],
        lambda: Pack(2)(IDS)["input_ids"],
        lambda: Pack(fold=True)(IDS)["input_ids"],
        lambda: packed(Pack(), Packing(2, batch_size=2)),
    ),
    ("Leave Pack's out", lambda: packed(Pack(4), Packing(3)), [[1, 2, 3]], lambda: packed(Pack(), Packing(3))),
    ("length to at least 2", lambda: Pack(1)(IDS), PADDED, lambda: Pack(2)(IDS)["input_ids"]),
    (
        r"Packing\(overflow",
        lambda: Pack(1)(IDS),
        3,
        lambda: packed(Pack(), Packing(1, batch_size=3, overflow="split")).unique().numel(),
    ),
    ("Leave it out: any id", lambda: CausalLM(None), PADDED, lambda: CausalLM()(IDS)["input_ids"]),
    (
        "fold=True and packed=False",
        lambda: CausalLM(packed=False, fold=True),
        PADDED,
        lambda: CausalLM(fold=True)(IDS)["input_ids"],
    ),
    (
        "Leave packed out, or.*TokenBudget",
        lambda: packed(CausalLM(packed=False), Packing(2)),
        [2, 2],
        lambda: packed(CausalLM(), Packing(2, batch_size=2)).shape,
        lambda: packed(CausalLM(packed=False), bl.TokenBudget(4)).shape,
    ),
    (
        "Leave round_to out, or change",
        lambda: packed(CausalLM(round_to=2), Packing(3)),
        [1, 2, 3],
        lambda: packed(CausalLM(), Packing(3))[0],
        lambda: packed(CausalLM(round_to=2), Packing(4))[0, :3],
    ),
    (
        r"CausalLM\(max_length=1\)",
        lambda: packed(CausalLM(), Packing(1), keys=[1, 0]),
        [[1], [3]],
        lambda: packed(CausalLM(max_length=1), Packing(1, batch_size=2), keys=[1, 0]).sort(0).values,
    ),
    ("rename the field", lambda: CausalLM()([{"ids": [1, 2]}]), [[1, 2]], lambda: CausalLM()(IDS[:1])["labels"]),
    (
        "without return_tensors",
        lambda: CausalLM()([{"input_ids": torch.tensor([[1, 2]])}]),
        [[1, 2]],
        lambda: CausalLM()(IDS[:1])["labels"],
    ),
    (
        "if it holds classes, leave it out",
        lambda: CausalLM()([IDS[0] | {"labels": 1}]),
        [[1, 2]],
        lambda: CausalLM()(IDS[:1])["labels"],
    ),
    (
        "one label for each id",
        lambda: CausalLM()([IDS[0] | {"labels": [2]}]),
        [[-100, 2]],
        lambda: CausalLM()([IDS[0] | {"labels": [-100, 2]}])["labels"],
    ),
    (
        "padding=False",
        lambda: CausalLM()([{"input_ids": [3, 0], "attention_mask": [1, 0]}]),
        [[3]],
        lambda: CausalLM()(MASKED[1:])["labels"],
    ),
    (
        "Give the labels that name",
        lambda: Pad().count_labels([{"y": [1, -100]}]),
        [1],
        lambda: Pad().count_labels([{"labels": [1, -100]}]),
    ),
    (
        "edge_index.T",
        lambda: edges(GRAPH | {"edge_index": torch.tensor([[0], [2]])}, Graphs()),
        SHIFTED,
        lambda: edges(GRAPH | {"edge_index": torch.tensor([[0], [2]]).T}, Graphs()),
    ),
    (
        "Name the right ones",
        lambda: edges({"x": [7] * 3, "e": [[0, 2]]}, Graphs()),
        SHIFTED,
        lambda: Graphs(edge_index="e")([{"x": [7] * 3, "e": [[0, 2]]}] * 2)["e"],
    ),
    (
        "Number the nodes from 0",
        lambda: edges(GRAPH | {"edge_index": [[1, 3]]}, Graphs()),
        SHIFTED,
        lambda: edges(GRAPH, Graphs()),
    ),
    (
        "Graphs adds the field 'ptr'",
        lambda: edges(GRAPH | {"ptr": 1}, Graphs()),
        SHIFTED,
        lambda: edges(GRAPH | {"own": 1}, Graphs()),
    ),
    (
        "Take it out of shift",
        lambda: edges(GRAPH | {"name": "a"}, Graphs(shift=["name"])),
        SHIFTED,
        lambda: edges(GRAPH | {"name": "a"}, Graphs(shift=[])),
    ),
    (
        r"give Graphs\(shift=\['root_index'\]\)",
        lambda: edges(GRAPH | {"root_index": [1]}, Graphs()),
        [1, 4],
        lambda: Graphs(shift=["root_index"])([GRAPH | {"root_index": [1]}] * 2)["root_index"],
    ),
    (
        r"and give Graphs\(shift=\[\]\)",
        lambda: edges(GRAPH | {"batch_of": [0] * 3}, Graphs()),
        SHIFTED,
        lambda: edges(GRAPH | {"batch_of": [0] * 3}, Graphs(shift=[])),
    ),
    (
        r"Graphs\(nodes='z'\)",
        lambda: Graphs()([{"w": [1], "z": [1, 1], "edge_index": [[0, 1]]}, {"w": [], "z": [1], "edge_index": []}]),
        [0, 2, 3],
        lambda: Graphs(nodes="z")(
            [{"w": [1], "z": [1, 1], "edge_index": [[0, 1]]}, {"w": [], "z": [1], "edge_index": []}]
        )["ptr"],
    ),
)
def test_the_cure_works(case):
    follow(*case)
