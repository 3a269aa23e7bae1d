# Select with: data/sampler=class_batches. A batch holds a few rows each of several classes.
_target_: batchloom.ClassBatches
classes: 4  # data.batch_size replaces it with as many as fit
rows: 16  # of each class. 1: no two rows of a batch share a class
key: target
drop_last: false  # true: every batch is exactly classes by rows
