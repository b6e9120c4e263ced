"""The optimiser and its step, from pixels to masked weights, eager or as a CUDA graph."""

import math
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

from prunery.data.augment import Normalise, make_views
from prunery.importers.models.weights import restore_state
from prunery.objectives import Batch, Objective
from prunery.pruning import Pruner
from prunery.train.hardware import Hardware
from prunery.train.phase import Optimisation, Phase

_EAGER_STEPS_BEFORE_CAPTURE = 3
# Root mean squares. A tensor that starts at zero must still be able to move.
_USUAL_SIZE, _LEAST_SIZE = 0.05, 0.01


class _Task(nn.Module):
    """Everything that trains, as the one module that DDP wraps."""

    def __init__(self, model: nn.Module, objective: Objective) -> None:
        super().__init__()
        self.model, self.objective = model, objective

    def forward(self, views: list[Tensor], labels: Tensor) -> dict[str, Tensor]:
        losses = self.objective(self.model, Batch(views, labels))
        return losses | {"total": self.objective.total(losses)}


class TrainingStep:
    """Reads nothing back from the device: losses add up there until the epoch ends."""

    def __init__(
        self,
        model: nn.Module,
        objective: Objective,
        pruner: Pruner,
        phase: Phase,
        normalise: Normalise,
        hardware: Hardware,
    ) -> None:
        self.pruner, self.phase, self.normalise, self.hardware = pruner, phase, normalise, hardware
        self.model, self.objective = model, objective
        self.task: Any = _Task(model, objective)
        self.parameters = [each for each in self.task.parameters() if each.requires_grad]
        self.optimizer = make_optimizer(self.parameters, phase.optimisation, hardware)
        if hardware.ranks > 1:
            self.task = nn.parallel.DistributedDataParallel(self.task, find_unused_parameters=True)
        if hardware.compile:
            self.task = torch.compile(self.task)
        self.begin_epoch()

    def begin_epoch(self) -> None:
        self.task.train()
        self.sums: dict[str, Tensor] = {}
        self.count = 0
        # The objective may have changed between epochs, so each captures its own graph.
        self.graph: torch.cuda.CUDAGraph | None = None

    def __call__(self, images: Tensor, labels: Tensor, rate: float) -> None:
        for group in self.optimizer.param_groups:
            if self.hardware.cuda_graph:
                group["lr"].fill_(rate * group["share"])
            else:
                group["lr"] = rate * group["share"]
        (self._run_graphed if self.hardware.cuda_graph else self._run)(images, labels)
        self.pruner.advance()
        self.count += 1

    def mean_losses(self) -> dict[str, float]:
        return self._read(self.sums, self.count)

    def latest_losses(self) -> dict[str, float]:
        return self._read(self.latest, 1)

    def _read(self, sums: dict[str, Tensor], steps: int) -> dict[str, float]:
        total = self.hardware.sum_over_ranks(torch.stack(list(sums.values())))
        return dict(zip(sums, (total / steps / self.hardware.ranks).tolist(), strict=True))

    def state_dict(self) -> dict[str, Any]:
        """Of the optimiser, the momenta only: how it runs belongs to this process."""
        held = self.optimizer.state
        return {
            "model": self.model.state_dict(),
            "objective": self.objective.state_dict(),
            "pruner": self.pruner.state_dict(),
            "optimizer": {n: held[each] for n, each in enumerate(self.parameters) if each in held},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        restore_state(self.model, state["model"])
        self.objective.load_state_dict(state["objective"])
        self.pruner.load_state_dict(state["pruner"])
        groups = self.optimizer.param_groups
        rates = [group["lr"] for group in groups]
        places = {each: n for n, each in enumerate(p for group in groups for p in group["params"])}
        momenta = {places[self.parameters[n]]: each for n, each in state["optimizer"].items()}
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": momenta})
        for group, rate in zip(self.optimizer.param_groups, rates, strict=True):
            group["lr"] = rate

    def _run(self, images: Tensor, labels: Tensor) -> None:
        self.optimizer.zero_grad()
        views = make_views(images, self.phase.augmentation, self.normalise)
        with self.hardware.autocast():
            losses = self.task(views, labels)
        losses["total"].backward()
        if self.phase.optimisation.clip:
            nn.utils.clip_grad_norm_(self.parameters, self.phase.optimisation.clip)
        self.pruner.before_step()
        self.optimizer.step()
        self.pruner.enforce()
        self.latest = {name: loss.detach() for name, loss in losses.items()}
        for name, loss in self.latest.items():
            self.sums.setdefault(name, torch.zeros_like(loss)).add_(loss)

    def _run_graphed(self, images: Tensor, labels: Tensor) -> None:
        if self.count < _EAGER_STEPS_BEFORE_CAPTURE:
            # Capture needs lazy state made beforehand, on a side stream.
            side = torch.cuda.Stream()
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                self._run(images, labels)
            torch.cuda.current_stream().wait_stream(side)
            return
        if self.graph is None:
            self.inputs = images.clone(), labels.clone()
            self.graph = torch.cuda.CUDAGraph()
            self.optimizer.zero_grad()
            with torch.cuda.graph(self.graph):
                self._run(*self.inputs)
        self.inputs[0].copy_(images)
        self.inputs[1].copy_(labels)
        self.graph.replay()


def make_optimizer(
    parameters: list[nn.Parameter], how: Optimisation, hardware: Hardware
) -> torch.optim.Optimizer:
    """Each group's "share" is to be multiplied into its rate."""
    by_share: dict[float, list[Tensor]] = defaultdict(list)
    for parameter in parameters:
        by_share[rate_share(parameter) if how.by_size else 1.0].append(parameter)
    groups = [
        {
            "params": tensors,
            "share": share,
            "lr": torch.tensor(how.lr, device=hardware.device) if hardware.cuda_graph else how.lr,
        }
        for share, tensors in by_share.items()
    ]
    if how.kind == "adamw":
        graphed = hardware.cuda_graph
        return torch.optim.AdamW(groups, weight_decay=how.decay, fused=True, capturable=graphed)
    return torch.optim.SGD(groups, momentum=how.momentum, weight_decay=how.decay, fused=True)


def rate_share(parameter: Tensor) -> float:
    """AdamW moves every weight by about its rate, and published nets' weights differ twentyfold
    in size: a rate that hardly stirs one net wrecks another."""
    kept = max(1, int(parameter.count_nonzero()))
    size = float(parameter.detach().norm()) / math.sqrt(kept)
    # Scales near 1 and biases are no measure of how far they need to move.
    size = max(_LEAST_SIZE, size if parameter.ndim > 1 else min(size, _USUAL_SIZE))
    # In steps of a root of two, since the optimiser runs once for each group.
    return 2 ** (round(2 * math.log2(size / _USUAL_SIZE)) / 2)
