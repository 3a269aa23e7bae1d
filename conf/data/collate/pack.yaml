# Select with: data/sampler=packing data/collate=pack. That sampler uses this collate by default.
_target_: batchloom.Pack
length: null  # null: the sampler's pack_length
val: null
position_ids: position_ids
segment_ids: segment_ids
blank_first: false
dtype: null
fold: false  # true: lines as wide as the longest row, under any sampler
