# Select with: trainer=ddp trainer.devices=4. One process per GPU or, where there is none, CPU processes over gloo.
defaults:
  - default
  - _self_

accelerator: auto
devices: 2
strategy: ddp
