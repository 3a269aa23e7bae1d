# Select with: data/source=store data.source.path=my_folder. The columns stay on disk, memory-mapped.
_target_: batchloom.StoreSource
path: ???  # holds train, and maybe val, test and predict, each written by save_columns
target: target
task: null  # classification, regression or tagging; null: told from the target
