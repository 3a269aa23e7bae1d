import pytest
import torch

from batchloom import SyntheticGraphs


def test_each_graph_is_a_tree_with_its_edges_in_both_directions(plain):
    splits = plain(SyntheticGraphs(50, min_nodes=1, max_nodes=6))
    assert {split: len(columns["target"]) for split, columns in splits.items()} == {"train": 40, "val": 5, "test": 5}
    train = splits["train"]
    assert set(map(len, train["nodes"])) == {1, 2, 3, 4, 5, 6}
    for nodes, edges in zip(train["nodes"], train["edge_index"], strict=True):
        assert sorted(edges) == sorted(edge[::-1] for edge in edges)
        assert sorted(a for a, b in edges if a > b) == list(range(1, len(nodes)))


def test_the_edges_alone_tell_the_class():
    source = SyntheticGraphs(200, min_nodes=24, max_nodes=24)
    train = source.splits()["train"]
    nodes, edges = train["nodes"].values.reshape(160, 24, 3), train["edge_index"].values.reshape(160, -1, 2)
    assert (nodes == nodes[0]).all()
    alike = (nodes[0, edges[..., 0]] == nodes[0, edges[..., 1]]).all(-1).float().mean(1)
    assert source.schema().labels == ("alike", "mixed", "unlike")
    assert (2 - torch.bucketize(alike, torch.tensor([0.25, 0.75])) == train["target"]).float().mean() > 0.9


def test_the_split_seed_alone_fixes_the_graphs(plain):
    first, again, other = (SyntheticGraphs(20, split_seed=seed) for seed in (0, 0, 1))
    assert plain(first) == plain(again) != plain(other)
    assert first.data_hash() == again.data_hash() != other.data_hash()


def test_all_graphs_are_predicted_and_no_file_is_read():
    source = SyntheticGraphs(20)
    columns = source.for_file(None, "predict").splits()["predict"]
    assert (list(columns), len(columns["nodes"])) == (["nodes", "edge_index"], 20)
    with pytest.raises(ValueError, match="cannot be read from"):
        source.for_file("my.csv", "test").splits()


def test_sizes_in_the_wrong_order_are_refused():
    with pytest.raises(ValueError, match="max_nodes must be at least 16, but got 8"):
        SyntheticGraphs(max_nodes=8)
