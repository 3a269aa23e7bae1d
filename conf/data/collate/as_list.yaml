# Select with: data/collate=as_list. Gives a list of the rows as they are.
_target_: batchloom.AsList
