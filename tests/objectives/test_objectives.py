import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

import prunery
from prunery.objectives import Batch, Contrastive, CrossEntropy
from prunery.papers.bacp import Bacp
from tests.nets import tiny


def plain_loop(student, anchor, labels, temperature):
    rows, labels = student.double().tolist() + anchor.double().tolist(), labels * 2
    total = 0.0
    for i, row in enumerate(rows):
        s = [sum(a * b for a, b in zip(row, other, strict=True)) / temperature for other in rows]
        log_sum = math.log(sum(math.exp(value) for k, value in enumerate(s) if k != i))
        same = [s[j] - log_sum for j in range(len(rows)) if j != i and labels[j] == labels[i]]
        total -= s[(i + len(student)) % len(rows)] - log_sum + sum(same) / len(same)
    return total / len(rows)


@given(st.lists(st.integers(0, 3), min_size=1, max_size=9), st.sampled_from([0.05, 0.15, 1.0]))
def test_the_contrastive_loss_against_a_float64_loop(labels, temperature):
    student, anchor = F.normalize(torch.randn(2, len(labels), 7), dim=2)
    actual = prunery.contrastive_loss(student, anchor, torch.tensor(labels), temperature)
    assert float(actual) == pytest.approx(
        plain_loop(student, anchor, labels, temperature), abs=1e-4
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("count", [1, 5])
def test_the_contrastive_loss_stays_finite(dtype, count):
    student, anchor = F.normalize(torch.randn(2, count, 8), dim=2).to(dtype)
    student[0] = 0
    student.requires_grad_()
    with torch.autocast("cpu", torch.bfloat16):
        loss = prunery.contrastive_loss(student, anchor, torch.arange(count) % 2, 0.01)
    loss.backward()
    assert loss.dtype == torch.float32
    assert loss.isfinite()
    assert student.grad.isfinite().all()


def test_bacps_anchors_see_the_second_view_and_stay_frozen():
    model, dense = tiny().eval(), tiny().eval()
    batch = Batch(list(torch.randn(2, 6, 3, 8, 8)), torch.arange(6) % 3)
    weights = {"finetuned": 0.5, "snapshot": 0.25, "cross_entropy": 0.25}
    objective = Contrastive(model, batch.views[0], {"finetuned": dense}, weights)
    assert objective(model, batch)["snapshot"] == 0

    def embedding(net, head, view):
        return F.normalize(head(net[3][:2](net[:3](view))), dim=1)

    objective.end_epoch(model, 1)
    remembered = embedding(model, objective.head, batch.views[1]).detach()
    for parameter in (*model.parameters(), *objective.head.parameters()):
        parameter.data += 0.1 * torch.randn_like(parameter)
    losses = objective(model, batch)
    student = embedding(model, objective.head, batch.views[0])
    anchors = {
        "snapshot": remembered,
        "finetuned": embedding(dense, objective.anchor_head, batch.views[1]),
    }
    for name, anchor in anchors.items():
        torch.testing.assert_close(
            losses[name], prunery.contrastive_loss(student, anchor, batch.labels)
        )
    torch.testing.assert_close(
        objective.total(losses), sum(weights[n] * losses[n] for n in weights)
    )
    assert [n for n, p in objective.named_parameters() if p.requires_grad] == [
        "head.weight",
        "head.bias",
    ]


def test_ablation_settings():
    settings = Bacp.request(
        {"pretrained_loss_weight": 0, "snapshots": 4, "snapshot_schedule": "even"}
    )
    assert settings.snapshot_epochs(50) == [10, 20, 30, 40]
    assert settings.loss_weights() == pytest.approx(
        dict.fromkeys(["finetuned", "snapshot", "cross_entropy"], 1 / 3)
    )


def test_mixup_mixes_the_losses_as_it_mixes_the_images():
    images, seen = torch.eye(16).view(16, 1, 4, 4), []
    logits = torch.randn(16, 16)
    loss = CrossEntropy(mixup_alpha=1.0)(
        lambda x: seen.append(x) or logits, Batch([images], torch.arange(16))
    )
    shares = seen[0].flatten(1)
    assert len(shares.round(decimals=5).unique()) in (3, 4)
    torch.testing.assert_close(loss["cross_entropy"], F.cross_entropy(logits, shares))


def test_distillation_is_the_softened_divergence():
    student, teacher = torch.randn(2, 5, 3)
    objective = CrossEntropy(teacher=lambda _: teacher)
    loss = objective(lambda _: student, Batch([student], torch.zeros(5).long()))["distillation"]
    p, q = (teacher / 2).softmax(1), (student / 2).softmax(1)
    torch.testing.assert_close(loss, 4 * (p * (p / q).log()).sum(1).mean())
