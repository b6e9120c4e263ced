# BaCP's three arms and two seeds on the built-in images: a check of the machinery, not a result.
base:
  arch: resnet20
  dataset: fashion-sample
  subset: 1280
  sparsity: 0.8
  epochs: 3
  dense_epochs: 3
  dense_lr: 0.1
  batch_size: 32
  pretrained_loss_weight: 0
axes:
  recipe: [iterative, ce-only, bacp]
seeds: [1, 2]
