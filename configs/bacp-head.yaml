# The projection head: 12 runs. The sparsities and the heads are our choice, not the paper's.
base:
  dataset: cifar10
  pretrained: true
  small_stem: true
  arch: torchvision:mobilenet_v2
  recipe: bacp
axes:
  sparsity: [0.95, 0.99]
  variant:
    - {head_width: 128}
    - {head_width: 64}
    - {head_width: 32}
    - {head_width: 16}
    - {head: frozen}
    - {head: absent}
seeds: [1]
