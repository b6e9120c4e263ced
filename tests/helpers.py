import numpy as np
import torch
from torch import nn

TORCHVISION = """resnet18 resnet50 resnext50_32x4d vgg11 vgg11_bn mobilenet_v2 mobilenet_v3_small
efficientnet_b0 densenet121 squeezenet1_1 shufflenet_v2_x1_0 regnet_y_400mf mnasnet0_5 googlenet
convnext_tiny alexnet""".split()
TIMM = """resnet26d seresnet18 ecaresnet26t res2net50_26w_4s ghostnet_100 mobilenetv4_conv_small
tf_efficientnet_lite0 repvgg_a0 rexnet_100 dla34 cspresnet50 convnext_atto hrnet_w18_small
resnest14d""".split()
ZOO = [f"torchvision:{name}" for name in TORCHVISION] + [f"timm:{name}" for name in TIMM]


@torch.no_grad()
def lived_in(model, images):
    """Biases, scales and statistics that are not the defaults, and that keep the signal alive."""
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.normal_(0, 0.1)
        elif parameter.squeeze().ndim == 1:
            parameter.uniform_(0.4, 1.0)
    norms = [m for m in model.modules() if isinstance(m, nn.BatchNorm2d | nn.BatchNorm1d)]
    model.eval()
    for norm in norms:
        norm.momentum = 1.0
        norm.train()
    model(images)
    for norm in norms:
        norm.running_var.add_(0.2)
    return model.eval()


def relative_error(actual, expected):
    actual, expected = (np.asarray(torch.as_tensor(x).detach()) for x in (actual, expected))
    assert actual.shape == expected.shape
    return np.abs(actual - expected).max() / max(np.abs(expected).max(), 1e-6)
