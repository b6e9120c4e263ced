import pytest
import torch
from torch import nn
from torch.nn import functional

from prunery.papers.soft_filter import SoftFilter
from prunery.pruning import SoftFilterPruner
from prunery.pruning.filters import convolution_filters

IMAGES = torch.randn(32, 3, 8, 8, generator=torch.Generator().manual_seed(0))
LABELS = torch.arange(32) % 4


def settled(bias):
    layers = nn.Conv2d(3, 16, 3, bias=bias), nn.BatchNorm2d(16, momentum=1.0), nn.Tanh()
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(576, 4))
    model[1].bias.data.fill_(0.3)
    model(IMAGES)
    filters = convolution_filters(model, IMAGES, shortcuts=False)
    return model.train(), SoftFilterPruner(model, filters, rate=0.75, epochs=9, fixed_from=8)


def gradient_lengths(model):
    model.zero_grad()
    functional.cross_entropy(model(IMAGES), LABELS).backward()
    return model[0].weight.grad.flatten(1).norm(dim=1)


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("prunings", [1, 3])
def test_a_zeroed_filter_gets_a_gradient_of_the_usual_size(bias, prunings):
    model, pruner = settled(bias)
    before = gradient_lengths(model)
    for completed in range(1, prunings + 1):
        pruner.end_epoch(completed)
    zeroed = ~model[0].weight.flatten(1).any(1)
    growth = (gradient_lengths(model) / before)[zeroed]
    assert len(growth) == 4 and growth.min() > 0.2 and growth.max() < 5


@pytest.mark.parametrize("bias", [False, True])
def test_a_zeroed_filter_emits_batch_norms_shift_in_both_modes(bias):
    model, pruner = settled(bias)
    pruner.end_epoch(1)
    zeroed = ~model[0].weight.flatten(1).any(1)
    for training in (False, True):
        emitted = model.train(training)[:2](IMAGES)[:, zeroed]
        assert torch.allclose(emitted, torch.tensor(0.3), atol=1e-4)


def test_a_fraction_in_hundredths_fixes_that_many_of_a_hundred_epochs():
    for fixed in range(101):
        assert SoftFilter(epochs=100, fixed_fraction=fixed / 100).fixed_from == 100 - fixed
