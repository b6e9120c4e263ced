# The control on every cell of the main grid: 270 runs. Give it the main grid's --out, whose
# dense runs and other two arms it reuses. The list of sparsities is our choice, not the paper's.
base:
  dataset: cifar10
  pretrained: true
  small_stem: true
  recipe: ce-only
axes:
  arch:
    - torchvision:resnet34
    - torchvision:resnet50
    - torchvision:vgg11
    - torchvision:vgg19
    - torchvision:mobilenet_v2
  criterion: [magnitude, snip-it, wanda]
  sparsity: [0.95, 0.97, 0.99, 0.995, 0.999, 0.9995]
seeds: [1, 2, 3]
