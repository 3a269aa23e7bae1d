defaults:
  - command
  - _self_
  - data: source
  - experiment: tabular

seed: 0
ranks: 1  # devices that would share each step
trainer:
  accumulate_grad_batches: 1  # for data/sampler=global_batches
plot: null  # draw the comparison to this .png, .svg or .pdf file

hydra:
  run:
    dir: .
  help:
    header: |
      batchloom-inspect: compare ways to batch your training data, and recommend one. It trains nothing.

      It takes the same data settings as batchloom-train:
        batchloom-inspect experiment=sequence
        batchloom-inspect experiment=sequence data.batch_size=32 ranks=8 plot=lengths.png
        batchloom-inspect data.source.path=my.csv 'data.source.text=[review]' data.source.target=mood
      Drawing needs matplotlib, which the plot extra installs.
