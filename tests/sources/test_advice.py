"""Each case is a call that is refused or warned of, what it is told, and the call that follows the advice."""

import json
import sys

import numpy as np
import pandas as pd
import pytest
import torch

from batchloom import ArraySource, Ragged, StoreSource, TableSource, save_columns

BODY = "".join(f"{n},{n % 5},{'ab'[n % 2]}\n" for n in range(20))
CLEAN = "x,g,kind\n" + BODY
GROUPS, TIME = {"split": "group", "split_by": "g"}, {"split": "time", "split_by": "x"}
ARFF = "% Plants\n\n@RELATION plants\n@attribute x real\n@attribute g real\n@attribute kind {a,b}\n@data\n" + BODY
OUT = ...  # an option to leave out


def told(caplog, make):
    caplog.clear()
    try:
        make().schema()
    except (ValueError, TypeError, OSError) as error:
        return str(error)
    return " ".join(record.getMessage() for record in caplog.records if record.levelname == "WARNING")


TABLES = {
    "Leave one of them out": (CLEAN, {"val_path": "other.csv", "val_fraction": 0.2}, {"val_fraction": OUT}),
    "Leave val_path out to cut": (CLEAN, {"val_path": "my.csv"}, {"val_path": OUT}),
    "Keep their sum below 1": (CLEAN, {"val_fraction": 0.9}, {"val_fraction": 0.5}),
    "split=time needs split_by": (CLEAN, {"split": "time"}, TIME),
    "split=column needs split_by: the one": (CLEAN, {"split": "column", "split_by": ["x", "g"]}, GROUPS),
    "Set split to column, group": (CLEAN, {"split_by": "g"}, GROUPS),
    "Leave split and split_by out": (
        CLEAN,
        GROUPS | {"val_fraction": 0, "test_fraction": 0},
        {"split": OUT, "split_by": OUT},
    ),
    "set test_fraction=0 or val_fraction=0": (
        CLEAN,
        GROUPS | {"split_by": "kind"},
        {"test_fraction": 0, "min_count": 1},
    ),
    "needs folds": (CLEAN, {"fold": 1}, {"folds": 5}),
    "must be below 5": (CLEAN, {"folds": 5, "fold": 5}, {"fold": 4}),
    "folds must be at least 2": (CLEAN, {"folds": 1}, {"folds": 2}),
    "later than they validate. Leave folds out": (CLEAN, TIME | {"folds": 3}, {"folds": OUT}),
    "Leave val_path or folds out": (CLEAN, {"folds": 3, "val_path": "other.csv"}, {"val_path": OUT}),
    "Leave val_fraction or folds out": (CLEAN, {"folds": 3, "val_fraction": 0.2}, {"val_fraction": OUT}),
    "only split=time parses dates": (CLEAN, {"date_format": "%Y"}, {"date_format": OUT}),
    "no format of Python's strptime": (
        "x,g,kind\n" + "".join(f"1,0{day}/01/2024,{'ab'[day % 2]}\n" for day in range(1, 10)),
        {"split": "time", "split_by": "g", "date_format": "DD/MM/YYYY"},
        {"date_format": "%d/%m/%Y"},
    ),
    "Give split_by as well": (
        "x,g,kind\n" + "a b,1,A B\n" * 20,
        {"numeric": OUT, "tokens": "x", "task": "tagging", "split": "stratified"},
        {"split_by": "g"},
    ),
    "or add it to group_by": (
        "x,g,kind\n" + "".join(f"{n % 4},{n % 2},{'ab'[n % 2]}\n" for n in range(20)),
        {"group_by": "g", "split": "group", "split_by": "x", "test_fraction": 0},
        {"group_by": ["g", "x"]},
    ),
    "Name it in tokens or number_lists, or set group_by": (CLEAN, {"task": "tagging"}, {"group_by": "g"}),
    "add the value to the option missing": (CLEAN + "?,1,a\n", {}, {"missing": "?"}),
    "read the column as categorical": (
        CLEAN + "?,1,a\n",
        {},
        {"numeric": OUT, "categorical": ["x"], "val_fraction": 0, "test_fraction": 0},
    ),
    "task=classification": ("x,kind\n" + "1,1.5\n2,2.5\n3,3.5\n4,none?\n" * 5, {}, {"task": "classification"}),
    "Set task to choose yourself": (CLEAN, {"target": "g"}, {"task": "regression"}),
    "It is read as a decimal point": ("x;kind\n" + "1.200;a\n2.500;b\n" * 9, {}, {"decimal_comma": True}),
    "or decimal_comma=false if it is decimal": ("x;kind\n" + "1.200;a\n950;b\n" * 9, {}, {"decimal_comma": False}),
    "set quoted=false": (CLEAN + '1,"5,a\n', {}, {"quoted": False}),
    "quoted=true if this is one cell": ("x\tg\tkind\n" + '1\t"a\tb\nc"\ta\n2\td\tb\n' * 9, {}, {"quoted": True}),
    "Set delimiter to choose yourself": (
        "1,5;a\n2,5;b\n" * 9,
        {"header": False, "numeric": 0, "target": 1},
        {"delimiter": ";"},
    ),
    "separated by '::'": (CLEAN.replace(",", "::"), {}, {"delimiter": "::"}),
    "separated by '~'": (BODY.replace(",", "~"), {"header": False, "numeric": 0, "target": -1}, {"delimiter": "~"}),
    "Set format=spaces instead": (
        CLEAN.replace(",", "  "),
        {"delimiter": r"\s+"},
        {"delimiter": OUT, "format": "spaces"},
    ),
    "Leave delimiter out": (CLEAN.replace(",", " "), {"delimiter": ",", "format": "spaces"}, {"delimiter": OUT}),
    "delimiter must be text": (CLEAN, {"delimiter": ""}, {"delimiter": ","}),
    "have format=json": (
        json.dumps([{"x": n, "kind": "ab"[n % 2]} for n in range(20)], indent=1),
        {"format": "jsonl"},
        {"format": "json"},
    ),
    "or set format": (CLEAN, {"format": "parquet"}, {"format": "csv"}),
    "Save the lines below @data": (
        ARFF,
        {},
        {"text": BODY + "?,1,a\n", "header": ["x", "g", "kind"], "missing": ["?"]},
    ),
    "holds no number in any training row": ("x,g,kind\n" + ",1,a\n,2,b\n" * 9, {}, {"numeric": "g"}),
    "No value of 'g' occurs 9 time": (CLEAN, {"tokens": "g", "min_count": 9}, {"min_count": 1}),
    "Check that target and task": (
        "x,kind\n" + "".join(f"1,{n}.5\n" for n in range(40)),
        {"task": "classification"},
        {"task": "regression"},
    ),
    "Name a column of lists in tokens": (
        "x;g;kind\n" + "1;[1, 2];a\n2;[3, 1];b\n" * 9,
        {"categorical": "g"},
        {"categorical": OUT, "tokens": "g"},
    ),
    "Shorten it": (CLEAN + "1," + "9" * 2_000_000 + ",a\n", {}, {"text": CLEAN + "1," + "9" * 1_900_000 + ",a\n"}),
}


@pytest.mark.parametrize("advice", TABLES)
def test_the_advice_for_a_table_works(write, caplog, advice):
    def make(text, **options):
        options = {"numeric": "x", "target": "kind", **options}
        return lambda: TableSource(write(text), **{name: value for name, value in options.items() if value is not OUT})

    write("x,kind\n1,a\n", "other.csv")
    text, options, fix = TABLES[advice]
    assert advice in told(caplog, make(text, **options))
    mended = told(caplog, make(**{"text": text} | options | fix))
    assert not mended or "distinct labels" in mended or "are not among" in mended


@pytest.mark.parametrize("name", ["my.arff", "my.csv", "my.json", "my.txt.gz", "my"])
@pytest.mark.parametrize(
    ("text", "kind"),
    [
        (ARFF, "an ARFF file"),
        ("# made\n+1 1:0.5 3:-1e-3 \n-1\n2 qid:1 2:1 # a\n", "a libsvm"),
        ("1,3 4:1\n2 7:1\n", "a libsvm"),
    ],
)
def test_arff_and_libsvm_are_refused_as_what_they_are(write, name, text, kind):
    for options in (
        {"numeric": "x", "target": "kind"},
        {"rest": True, "target": 0, "header": False, "format": "spaces"},
    ):
        with pytest.raises(ValueError, match=f"is {kind}"):
            TableSource(write(text, name), **options).splits()


def test_times_of_day_are_no_libsvm_features(uncut, labels):
    assert labels(uncut("1 9:30 10:15\n0 12:00 12:45\n", header=False, format="spaces", rest=True, target=0)) == [
        "1",
        "0",
    ]


MOVIES = [
    ["1", "Léon: The Professional (1994)", "Crime|Drama"],
    ["2", '"Great" Cats, The\t(1998)', "Musical"],
    ["3", "", "A"],
]


@pytest.mark.parametrize("delimiter", ["::", "|||||", "§", " ; ", "\x01", "~"])
def test_a_delimiter_of_any_length_cuts_the_cells(uncut, labels, delimiter):
    options = {
        "header": False,
        "numeric": 0,
        "categorical": 1,
        "target": 2,
        "delimiter": delimiter,
        "encoding": "latin-1",
    }
    options |= {"quoted": False} if delimiter in "\x01~" else {}
    source = uncut("".join(delimiter.join(row) + "\r\n" for row in MOVIES), "movies.dat", **options)
    assert source.for_file(None, "predict").input_values(["1"]) == {"1": [row[1] for row in MOVIES]}
    assert labels(source) == [row[2] for row in MOVIES]


def test_quotes_enclose_a_long_delimiter_and_a_short_row_is_named(uncut, labels):
    text = '"x"::"kind"\n1::"a::""b"""\n\n2::c\n'
    assert labels(uncut(text, numeric="x", delimiter="::")) == ['a::"b"', "c"]
    with pytest.raises(ValueError, match=r"Line 5 has 3 cell.*'3::d::e'.*holds '::'"):
        uncut(text + "3::d::e\n", numeric="x", delimiter="::").splits()
    assert labels(uncut("x\tkind\n1\ta,b\n", numeric="x", delimiter="\\t")) == ["a,b"]
    with pytest.raises(ValueError, match="separated by '::'"):
        uncut(
            "".join("::".join(row) + "\n" for row in MOVIES[:1] * 5 + MOVIES[2:]), header=False, text=1, target=-1
        ).splits()


def test_a_gap_in_a_file_of_one_column_is_written_as_na(uncut, write, caplog):
    source = uncut(CLEAN, numeric="x")
    assert len(source.for_file(write("x\n1\n\n2\n", "new.csv"), "predict").splits()["predict"]["numeric"]) == 2
    assert "write NA" in caplog.text
    assert len(source.for_file(write("x\n1\nNA\n2\n", "new.csv"), "predict").splits()["predict"]["numeric"]) == 3
    assert "1 of 3 rows of new.csv have no input, but get a prediction" in caplog.text


def test_a_frame_that_cannot_be_read_is_given_with_fewer_columns(caplog):
    frame = pd.DataFrame({"x": range(20), "kind": ["a", "b"] * 10, "wave": 1j})
    assert "only the columns that have a role" in told(caplog, lambda: TableSource(frame, numeric="x", target="kind"))
    assert not told(caplog, lambda: TableSource(frame[["x", "kind"]], numeric="x", target="kind"))


X, Y = np.arange(40.0).reshape(20, 2), np.arange(20) % 2
WORDS = np.array(["a", "b"] * 10)
ARRAYS = {
    "Set target to one of": ({"a": X, "b": Y}, {}, {"target": "b"}),
    "Remove it from the inputs": ({"x": X, "y": Y}, {"numeric": ["x", "y"]}, {"numeric": "x"}),
    "Add an array of features": ({"y": Y}, {}, {"arrays": {"x": X, "y": Y}}),
    "Choose those of one split": ({"x": X, "y": Y, "x_test": X[:5]}, {}, {"numeric": "x"}),
    "save its argmax": ({"x": X, "y": np.eye(2)[Y]}, {}, {"arrays": {"x": X, "y": np.eye(2)[Y].argmax(1)}}),
    "read it as categories": ({"x": WORDS, "y": Y}, {"numeric": "x"}, {"numeric": None, "categorical": "x"}),
    "labels.astype(str)": ({"x": X, "y": WORDS.astype(object)}, {}, {"arrays": {"x": X, "y": WORDS.astype(str)}}),
    "or NaN if it is missing": (
        {"x": np.where(X, X, np.inf), "y": Y},
        {},
        {"arrays": {"x": np.where(X, X, np.nan), "y": Y}},
    ),
    "Leave it out": ({"x": X, "y": Y, "n": 3}, {"numeric": ["x", "n"]}, {"numeric": "x"}),
    "Give a matrix with the target as a column": (X[:, :, None], {}, {"arrays": np.column_stack([X, Y]), "target": -1}),
    "a pair (x, y)": ((torch.tensor(X),) * 3, {}, {"arrays": (torch.tensor(X), torch.tensor(Y))}),
}


@pytest.mark.parametrize("advice", ARRAYS)
def test_the_advice_for_arrays_works(caplog, advice):
    def make(arrays, **options):
        name = {dict: "my.npz", tuple: "my.pt", np.ndarray: "my.npy"}[type(arrays)]
        save = {"my.npz": lambda: np.savez(name, **arrays), "my.pt": lambda: torch.save(arrays, name)}
        save.get(name, lambda: np.save(name, arrays))()
        return lambda: ArraySource(name, **options)

    arrays, options, fix = ARRAYS[advice]
    assert advice in told(caplog, make(arrays, **options))
    assert not told(caplog, make(**{"arrays": arrays} | options | fix))


GOOD = {"x": X, "target": Y}
STORES = {
    "Set target to one of": ({"x": X, "y": Y}, {"target": "label"}, {"target": "y"}),
    "Leave it out with columns": (GOOD | {"y": Y}, {"target": "y"}, {"columns": "x"}),
    "Set val_fraction=0": (GOOD, {"val_fraction": 0.2}, {"val_fraction": 0}),
    "one float a row for regression": (GOOD, {"task": "regression"}, {"data": {"x": X, "target": 1.0 * Y}}),
    "Count ids and classes from 0": ({"x": X, "target": 2 * Y - 1}, {}, {"data": GOOD}),
    "Save it as floats with one feature axis": (
        {"x": X[:, 0], "target": Y},
        {},
        {"data": {"x": X[:, :1], "target": Y}},
    ),
    "first feature of ones": (
        {"x": Ragged(X, range(21)), "target": Y},
        {},
        {"data": {"x": Ragged(np.column_stack([np.ones(20), X]), range(21)), "target": Y}},
    ),
}


@pytest.mark.parametrize("advice", STORES)
def test_the_advice_for_a_store_works(caplog, advice):
    def make(folder, data, **options):
        for split in ("train", "val"):
            save_columns(f"{folder}/{split}", data)
        return lambda: StoreSource(folder, **options)

    data, options, fix = STORES[advice]
    assert advice in told(caplog, make("wrong", data, **options))
    assert not told(caplog, make("right", **{"data": data} | options | fix))


def test_the_advice_for_a_later_store_works():
    save_columns("store/train", GOOD)
    save_columns("far", {"x": X, "target": 7 * Y, "more": {"a": Y}})
    save_columns("unknown", {"x": X, "target": 2 * Y})
    source = StoreSource("store")
    source.schema()
    with pytest.raises(ValueError, match="Give unknown classes the number 2"):
        source.for_file("far", "test").splits()
    assert source.for_file("unknown", "test").splits()["test"]["target"].max() == 2
    with pytest.raises(ValueError, match=r"'more' holds several columns.* Leave it out"):
        source.for_file("far", "predict").input_values(["more", "target"])
    assert source.for_file("far", "predict").input_values(["target"]) == {"target": (7 * Y).tolist()}
    with pytest.raises(FileNotFoundError, match=r"no folder .*store.test"):
        source.for_file("store", "test").splits()
    save_columns("store/test", GOOD)
    assert list(source.for_file("store", "test").splits()) == ["test"]


def test_a_missing_package_is_named(monkeypatch):
    pd.DataFrame({"target": Y}).to_parquet("my.parquet")
    with monkeypatch.context() as without, pytest.raises(ImportError, match="pip install pyarrow"):
        without.setitem(sys.modules, "pyarrow", None)
        StoreSource("my.parquet").splits()
    assert list(StoreSource("my.parquet").splits()) == ["train"]
