# Select with: data/collate=append. Gives a list with one tensor per row.
_target_: batchloom.Append
expand: true
batch_axis: 0
use_shared_mem: false
