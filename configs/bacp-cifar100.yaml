# BaCP on CIFAR-100: 108 runs. The criteria and sparsities are our choice, not the paper's.
base:
  dataset: cifar100
  pretrained: true
  small_stem: true
  arch: torchvision:resnet34
axes:
  criterion: [magnitude, snip-it, wanda]
  sparsity: [0.95, 0.97, 0.99, 0.995, 0.999, 0.9995]
  recipe: [iterative, bacp]
seeds: [1, 2, 3]
