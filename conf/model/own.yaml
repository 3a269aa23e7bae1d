# Select with: model=own model._target_=mine.Net +model.rate=0.1. The module may lie in the working folder.
_target_: ???  # a LightningModule; it gets the source's schema if it has an argument of that name
