# Select with: data/collate=stack. For rows of one shape, as data/sampler=key_buckets gives.
_target_: batchloom.Stack
use_shared_mem: false
