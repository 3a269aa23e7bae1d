# Select with: data/source=graphs. Synthetic data: random trees of two colours.
_target_: batchloom.SyntheticGraphs
num_graphs: 2000
min_nodes: 16
max_nodes: 32
val_fraction: 0.1
test_fraction: 0.1
split_seed: 0
