# Snapshot schedules: 8 runs. The model, sparsities and counts are our choice, not the paper's.
base:
  dataset: cifar10
  pretrained: true
  small_stem: true
  arch: torchvision:resnet34
  recipe: bacp
axes:
  sparsity: [0.99, 0.999]
  variant:
    - {snapshots: 2, snapshot_schedule: early}
    - {snapshots: 1, snapshot_schedule: even}
    - {snapshots: 2, snapshot_schedule: even}
    - {snapshots: 4, snapshot_schedule: even}
seeds: [1]
