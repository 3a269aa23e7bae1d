# Select with: data/source=own data.source._target_=mine.Readings +data.source.rows=1000
_target_: ???  # a subclass of batchloom.Source; the module may lie in the working folder
