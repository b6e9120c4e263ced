# The soft filter paper's six arms, on a schedule short enough for a CPU.
command: train
base:
  arch: resnet20
  dataset: cifar10
  subset: 8000
  epochs: 4
  batch_size: 64
  augment: true
axes:
  prune: [none, soft_filter]
  regularize: [none, mixup, cutout]
seeds: [1]
