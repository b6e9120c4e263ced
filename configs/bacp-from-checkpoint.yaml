# BaCP, its baseline, its control and the default, from a trained ResNet-20: 8 runs.
# Give it `--weights CHECKPOINT --dataset CIFAR10`. Five epochs in batches of 32 are 7,030 steps,
# where the paper's 75 epochs in batches of 512 are about 6,600.
base:
  arch: resnet20
  dataset: cifar10
  mean: [0.485, 0.456, 0.406]
  std: [0.229, 0.224, 0.225]
  epochs: 5
  batch_size: 32
axes:
  sparsity: [0.99, 0.9]
  recipe: [iterative, ce-only, bacp, straight-through]
exceptions:
  # ResNet-20 has no ImageNet weights, so the trained model takes that anchor's share too.
  - when: {recipe: bacp}
    set: {pretrained_loss_weight: 0, finetuned_loss_weight: 0.5}
seeds: [1]
