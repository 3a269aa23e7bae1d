# Select with: data/sampler=global_batches trainer.accumulate_grad_batches=4. Random steps, each cut by length.
_target_: batchloom.GlobalBatches
step_rows: 64  # per optimizer step, over all ranks
accumulate: null  # null: the Trainer's
key: null  # null: the length of the first ragged column, if there is one
drop_last: false
