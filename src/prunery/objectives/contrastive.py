"""BaCP's objective: pull the student's embeddings towards those of frozen anchors."""

import copy
from collections.abc import Collection, Mapping
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from prunery.importers.capture.capture import frozen_copy
from prunery.importers.models.surgery import Backbone, logits_and_features
from prunery.importers.models.weights import State, restore_state, state_copy
from prunery.importers.models.working_copy import copy_of
from prunery.objectives.base import Batch, Objective


def contrastive_loss(
    student: Tensor, anchor: Tensor, labels: Tensor, temperature: float = 0.15
) -> Tensor:
    """The instance loss plus the label loss over all 2B unit rows, in float32 or better."""
    with torch.autocast(student.device.type, enabled=False):
        rows = torch.cat([student, anchor])
        rows = rows.to(torch.promote_types(rows.dtype, torch.float32))
        similarity = rows @ rows.T / temperature
        itself = torch.eye(len(rows), dtype=torch.bool, device=rows.device)
        likelihood = similarity - similarity.masked_fill(itself, -torch.inf).logsumexp(1, True)
        both = labels.repeat(2)
        positive = (both[:, None] == both[None, :]) & ~itself
        by_instance = likelihood.roll(len(student), dims=1).diagonal().mean()
        by_label = ((likelihood * positive).sum(1) / positive.sum(1)).mean()
        return -by_instance - by_label


class Contrastive(Objective):
    """The student sees the batch's first view, and the anchors its last.

    `anchors` are whole classifiers by loss name; `loss_weights` may also name `cross_entropy`
    and `snapshot`. Build it with the model and `example` already on their device.
    """

    def __init__(
        self,
        model: nn.Module,
        example: Tensor,
        anchors: Mapping[str, nn.Module],
        loss_weights: Mapping[str, float],
        *,
        snapshot_epochs: Collection[int] = (1, 2),
        temperature: float = 0.15,
        head: Literal["trained", "frozen", "absent"] = "trained",
        head_width: int = 128,
    ) -> None:
        super().__init__()
        self.loss_weights, self.temperature, self.example = loss_weights, temperature, example
        self.snapshot_epochs = list(snapshot_epochs) if "snapshot" in loss_weights else []
        self.spare = (copy_of(model).eval().requires_grad_(False),)
        width = Backbone(self.spare[0])(example).shape[1]

        def new_head() -> nn.Module:
            layer = nn.Identity() if head == "absent" else nn.Linear(width, head_width)
            return layer.to(example.device)

        self.head = new_head().requires_grad_(head == "trained")
        self.anchor_head = new_head().requires_grad_(False)
        self.anchors = {name: frozen_copy(Backbone(net), example) for name, net in anchors.items()}
        self.snapshots: list[nn.Module] = []
        self.snapshot_states: list[tuple[State, State]] = []

    def forward(self, model: nn.Module, batch: Batch) -> dict[str, Tensor]:
        logits, features = logits_and_features(model, batch.views[0])
        student = _unit_rows(self.head(features))

        def pull_towards(embedding: Tensor) -> Tensor:
            return contrastive_loss(student, _unit_rows(embedding), batch.labels, self.temperature)

        view = batch.views[-1]
        with torch.no_grad():
            fixed = {name: self.anchor_head(net(view)) for name, net in self.anchors.items()}
            snapshots = [snapshot(view) for snapshot in self.snapshots]
        losses = {name: pull_towards(embedding) for name, embedding in fixed.items()}
        if "cross_entropy" in self.loss_weights:
            losses["cross_entropy"] = functional.cross_entropy(logits.float(), batch.labels)
        if "snapshot" in self.loss_weights:
            pulls = [pull_towards(each) for each in snapshots] or [student.new_zeros(())]
            losses["snapshot"] = torch.stack(pulls).mean()
        return losses

    def end_epoch(self, model: nn.Module, completed: int) -> None:
        for _ in range(self.snapshot_epochs.count(completed)):
            self._add_snapshot(state_copy(model), state_copy(self.head))

    def _add_snapshot(self, model_state: State, head_state: State) -> None:
        head = copy.deepcopy(self.head).requires_grad_(False)
        head.load_state_dict(head_state)
        restore_state(self.spare[0], model_state)
        self.snapshots.append(
            nn.Sequential(frozen_copy(Backbone(self.spare[0]), self.example), head)
        )
        self.snapshot_states.append((model_state, head_state))

    def get_extra_state(self) -> Any:
        return self.snapshot_states

    def set_extra_state(self, state: Any) -> None:
        self.snapshots, self.snapshot_states = [], []
        for model_state, head_state in state:
            self._add_snapshot(model_state, head_state)


def _unit_rows(embedding: Tensor) -> Tensor:
    return functional.normalize(embedding.float(), dim=1)
