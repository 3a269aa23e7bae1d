# Select with: data/collate=group. Each key names a field and its collate; other fields get the default.
# Add a field with: '+data.collate.words={_target_: batchloom.Pad, mask: mask}'
_target_: batchloom.Group
target:
  _target_: batchloom.Pad
  val: -100  # the label that cross-entropy ignores
