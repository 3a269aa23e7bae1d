# Select with: trainer=gpu, and data.on_device=true or data.pin_memory=true
defaults:
  - default
  - _self_

accelerator: gpu
