import warnings

import pytest
import torch
from torch import nn

import prunery
from prunery.importers.models.weights import read_state
from prunery.importers.models.working_copy import copy_of


class KeepsFeatures(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.kept = nn.Linear(2, 2), {}
        self.body.register_forward_hook(lambda _, __, output: self.kept.update(features=output))

    def forward(self, x):
        self.body(x)
        return self.kept["features"]


def test_a_copy_reads_the_features_that_its_own_hook_keeps():
    model, x = KeepsFeatures(), torch.randn(3, 2)
    model(torch.zeros(1, 2))
    assert torch.equal(copy_of(model)(x), nn.functional.linear(x, *model.parameters()))
    assert len(model.kept["features"]) == 1


def test_an_optimisers_state_is_not_taken_for_other_weights(tmp_path):
    model = nn.Linear(2, 2)
    adam = torch.optim.Adam(model.parameters())
    model(torch.ones(2)).sum().backward()
    adam.step()
    torch.save({"model": model.state_dict(), "optimizer": adam.state_dict()}, tmp_path / "c.pt")
    with warnings.catch_warnings(action="error"):
        assert read_state(tmp_path / "c.pt").keys() == {"weight", "bias"}


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torchscript_is_named_with_its_cure(tmp_path):
    torch.jit.trace(nn.Linear(2, 2), torch.ones(2)).save(tmp_path / "c.pt")
    with pytest.raises(prunery.PruneryError, match=r"TorchScript.*state_dict"):
        read_state(tmp_path / "c.pt")
