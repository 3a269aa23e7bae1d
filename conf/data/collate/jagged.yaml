# Select with: data/collate=jagged. Each ragged column becomes a jagged nested tensor.
_target_: batchloom.Jagged
