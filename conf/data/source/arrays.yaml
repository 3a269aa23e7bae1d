# Select with: data/source=arrays data.source.path=my.npz
_target_: batchloom.ArraySource
path: ???  # .npz, .npy or .pt

numeric: null  # names of arrays or, in a file of one matrix, column numbers; null: all but the target
categorical: null
target: null  # null: the array called target, y or label
task: null  # classification or regression; null: told from the target

val_path: null
test_path: null
split: random  # or stratified, or with split_by: group or time
split_by: null
val_fraction: 0.1
test_fraction: 0.1
split_seed: 0
