# Select with: data/collate=with_padding. For rows that are tuples of tensors, lists of tensors and None.
_target_: batchloom.collate_with_padding
_partial_: true
