# Select with: data/sampler=token_budget data.sampler.max_tokens=8192
_target_: batchloom.TokenBudget
max_tokens: 1024  # per rank, padding included
batch_size: null  # a cap on rows as well
num_buckets: null
round_to: null
key: null  # null: the length of the first ragged column. [source, target] budgets the sum of both
quadratic: null  # n: a row of padded length L costs L + L * L / n
costliest_first: false
even_sizes: false  # true: no short batch, and none of one row
