# Soft filter pruning from a trained ResNet-20, short enough for a CPU: 4 runs.
# Give it `--weights CHECKPOINT --dataset CIFAR10`. All four share one rate schedule.
command: train
base:
  arch: resnet20
  dataset: cifar10
  mean: [0.485, 0.456, 0.406]
  std: [0.229, 0.224, 0.225]
  epochs: 15
  optimizer: sgd
  lr: 0.01
  augment: true
  pruning_rate: 0.9
axes:
  arm:
    - {prune: soft_filter}
    - {prune: soft_filter, regularize: cutout}
    - {prune: soft_filter, regularize: mixup}
    - {prune: none}
seeds: [1]
