# VGG's learning rate: 18 runs. The sparsities are our choice, not the paper's.
base:
  dataset: cifar10
  pretrained: true
  small_stem: true
  arch: torchvision:vgg11
axes:
  sparsity: [0.99, 0.999]
  variant:
    - {recipe: iterative, lr: 0.01}
    - {recipe: bacp, lr: 0.05}
    - {recipe: bacp, lr: 0.1}
seeds: [1, 2, 3]
