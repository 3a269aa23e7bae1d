# Select with: data/source=arrays data.source.path=my.npz
_target_: batchloom.ArraySource
path: ???  # .npz, .npy or .pt

numeric: null  # names of arrays or, in a file of one matrix, column numbers; null: all but the target
categorical: null
target: null  # null: the array called target, y or label
task: null  # classification or regression; null: told from the target

val_path: null
test_path: null
split: random  # or stratified, or with split_by: group, time or column
split_by: null
val_fraction: 0.1
test_fraction: 0.1
split_seed: 0
folds: null  # deal the rows outside the test split into so many folds
fold: 0  # the one to validate on
date_format: null  # for split: time, such as "%d/%m/%Y"; null: told from the dates
