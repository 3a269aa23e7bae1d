# Select with: data/sampler=packing data.sampler.pack_length=2048. Rows are laid end to end in packs of one length.
_target_: batchloom.Packing
pack_length: 256
batch_size: 4  # packs, not rows
key: null  # null: the length of the first ragged column
costliest_first: false
overflow: refuse  # for a row longer than a pack: refuse, truncate or split
