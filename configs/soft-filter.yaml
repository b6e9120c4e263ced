# The 5 x 6 table of Vu, Wen and Nehoran, "How Not to Give a FLOP": 30 runs.
command: train
base:
  dataset: cifar10
  epochs: 200
  augment: true
  pruning_rate: 0.9
axes:
  arch: [resnet20, resnet32, resnet44, resnet56, resnet110]
  prune: [none, soft_filter]
  regularize: [none, mixup, cutout]
exceptions:
  # The authors' cutout runs use another schedule: x0.2 at epochs 60, 120 and 160.
  - when: {regularize: cutout}
    set: {milestones: [0.3, 0.6, 0.8], gamma: 0.2}
  # And on SVHN, x0.1 at 80 and 120: `--set dataset=svhn milestones=0.4,0.6 gamma=0.1`.
seeds: [1]
