import pytest
import torch
from torch import nn
from torch.nn import functional

from prunery.papers.soft_filter import SoftFilter
from prunery.pruning import SoftFilterPruner
from prunery.pruning.filters import convolution_filters

IMAGES = torch.randn(32, 3, 8, 8, generator=torch.Generator().manual_seed(0))
LABELS = torch.arange(32) % 4


def settled(bias, **schedule):
    layers = nn.Conv2d(3, 16, 3, bias=bias), nn.BatchNorm2d(16, momentum=1.0), nn.Tanh()
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(576, 4))
    model[1].bias.data.fill_(0.3)
    model(IMAGES)
    filters = convolution_filters(model, IMAGES, shortcuts=False)
    pruner = SoftFilterPruner(model, filters, rate=0.75, epochs=9, fixed_from=8, **schedule)
    return model.train(), pruner


def lengths(filters):
    return filters.flatten(1).norm(dim=1)


def backward(model):
    model.zero_grad()
    functional.cross_entropy(model(IMAGES), LABELS).backward()


def step(model, pruner, optimizer):
    backward(model)
    pruner.before_step()
    optimizer.step()
    pruner.after_step()


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("prunings", [1, 3])
def test_only_a_zeroed_filters_gradient_is_capped(bias, prunings):
    model, pruner = settled(bias)
    for completed in range(1, prunings + 1):
        pruner.end_epoch(completed)
    zeroed = lengths(model[0].weight) == 0
    backward(model)
    raw = model[0].weight.grad.clone()
    pruner.before_step()
    capped, usual = model[0].weight.grad, lengths(raw)[~zeroed].mean()
    assert zeroed.sum() == 4 and lengths(raw)[zeroed].min() > 50 * usual
    assert torch.allclose(lengths(capped)[zeroed], 30 * usual)
    assert torch.equal(capped[~zeroed], raw[~zeroed])


def test_a_filter_that_grows_back_displaces_an_idle_one_and_no_good_one():
    model, pruner = settled(bias=False)
    conv, norm = model[:2]
    optimizer = torch.optim.SGD(model.parameters(), 0.02, momentum=0.9)
    pruner.end_epoch(1)
    first = lengths(conv.weight) == 0
    idle = lengths(conv.weight).argmax()
    conv.weight.data[idle] *= 0.1
    norm.weight.data[idle] = 0
    norm.requires_grad_(False)
    for _ in range(5):
        step(model, pruner, optimizer)
    pruner.end_epoch(2)
    second = lengths(conv.weight) == 0
    assert (second & ~first).nonzero().flatten().tolist() == [idle]


@pytest.mark.parametrize("bias", [False, True])
def test_a_zeroed_filter_emits_batch_norms_shift_in_both_modes(bias):
    model, pruner = settled(bias)
    pruner.end_epoch(1)
    zeroed = ~model[0].weight.flatten(1).any(1)
    for training in (False, True):
        emitted = model.train(training)[:2](IMAGES)[:, zeroed]
        assert torch.allclose(emitted, torch.tensor(0.3), atol=1e-4)


@pytest.mark.parametrize(
    ("start", "period", "prunings"),
    [(1, 1, [1, 2, 3, 4, 5, 6, 7, 8]), (0, 3, [0, 3, 6, 8]), (5, 2, [5, 7, 8])],
)
def test_filters_are_zeroed_by_start_and_period_and_as_the_mask_is_fixed(start, period, prunings):
    model, pruner = settled(bias=False, start=start, period=period)
    seen = []
    for completed in range(10):
        nn.init.normal_(model[0].weight)
        pruner.end_epoch(completed)
        if not lengths(model[0].weight).all():
            seen.append(completed)
    assert seen == prunings


def test_a_fraction_in_hundredths_fixes_that_many_of_a_hundred_epochs():
    for fixed in range(101):
        settings = SoftFilter(epochs=100, fixed_fraction=fixed / 100, prune_start_epoch=0)
        assert settings.fixed_from == 100 - fixed


@pytest.mark.parametrize(("epochs", "start", "fixed_from"), [(200, 180, 180), (4, 9, 3), (1, 1, 0)])
def test_the_mask_waits_for_a_late_start_but_leaves_an_epoch_to_adapt(epochs, start, fixed_from):
    assert SoftFilter(epochs=epochs, prune_start_epoch=start).fixed_from == fixed_from
