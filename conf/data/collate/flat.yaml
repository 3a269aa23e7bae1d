# Select with: data/collate=flat. Each ragged column becomes a FlatBatch(values, cu_seqlens, max_length).
_target_: batchloom.Flat
