"""The one search: make each candidate that a strategy proposes, measure it, and pick the best."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from prunery.compress.search.measurements import Measurements
from prunery.importers.models.weights import restore_state, write_state
from prunery.runs.limits import Limits
from prunery.runs.report.summary import ms_text, size_text
from prunery.runs.result import Candidate
from prunery.terminal import say
from prunery.train.loop import Trainer
from prunery.train.phase import Phase

# A candidate that was only trained again costs the same as before, to rounding.
_SAME_COST = 1.01


@dataclass(frozen=True)
class Proposal:
    """How to make a candidate from an earlier one, `start`, or else from the dense model.

    It is trained, or cut with no training, or with neither it is the start as it is.
    """

    # Also its stage, which names its files and seeds its epochs.
    name: str
    start: str | None = None
    phases: Callable[[], Sequence[Phase]] | None = None
    cut: Callable[[], None] | None = None
    # Only to inform the strategy: it is built in haste, and neither kept nor picked.
    probe: bool = False
    # What its record says beside the measurements.
    facts: Mapping[str, Any] = field(default_factory=dict)


# Given the candidates measured so far, a list that has grown by one after each proposal.
Strategy = Callable[[Sequence[Candidate]], Iterator[Proposal]]


def search(
    strategy: Strategy,
    limits: Limits,
    trainer: Trainer,
    dense: nn.Module,
    measurements: Measurements,
) -> tuple[list[Candidate], list[str]]:
    """The candidates, and the stages that led to the one picked, where the model is left."""
    tried: list[Candidate] = []
    stages_to: dict[str | None, list[str]] = {None: []}

    def load(name: str | None) -> None:
        if stages := stages_to[name]:
            trainer.run_stage(stages[-1], [])
        else:
            restore_state(trainer.model, dense.state_dict())

    for proposal in strategy(tried):
        name = proposal.name
        load(proposal.start)
        stages_to[name] = stages_to[proposal.start] + _make(proposal, trainer)
        tried.append(candidate := measurements.of(name, not proposal.probe, proposal.facts))
        if proposal.probe:
            continue
        if limits.on_accuracy:
            candidate["fits"] = limits.allow(candidate)
        if trainer.hardware.leads:
            say(_announcement(candidate, limits))
    candidates = list({each["name"]: each for each in tried if each["settled"]}.values())
    best = pick(candidates, limits)
    picked = best["name"] if best else None
    load(picked)
    return candidates, stages_to[picked]


def pick(candidates: Sequence[Candidate], limits: Limits) -> Candidate | None:
    """Within limits on accuracy the cheapest, and within others the most accurate.

    If a time or a size is missed, it is the last candidate, so that the run can say by how much.
    """
    fitting = [each for each in candidates if limits.allow(each)]
    if not limits.on_accuracy:
        return min(fitting or candidates[-1:], key=lambda each: each["drop"], default=None)
    least = min((each["cost_kept"] for each in fitting), default=0)
    cheapest = (each for each in fitting if each["cost_kept"] <= _SAME_COST * least)
    return min(cheapest, key=lambda each: each["drop"], default=None)


def _make(proposal: Proposal, trainer: Trainer) -> list[str]:
    """Change the trainer's model, and give the stage that now holds it, if there is one."""
    if proposal.phases:
        trainer.run_stage(proposal.name, proposal.phases())
    elif proposal.cut:
        proposal.cut()
        if trainer.hardware.leads and not proposal.probe:
            write_state(trainer.model, trainer.folder.stage_weights(proposal.name))
    return [proposal.name] if (proposal.phases or proposal.cut) and not proposal.probe else []


def _announcement(candidate: Candidate, limits: Limits) -> str:
    text = (
        f"{candidate['name']}: {ms_text(candidate['latency_ms'])}, "
        f"{size_text(candidate['file_bytes'])}, "
        f"{0 - candidate['drop']:+.1f} points (standard error {candidate['drop_error']:.1f})"
    )
    if limits.max_class_drop is not None:
        text += f", {0 - candidate['class_drop']:+.1f} in the worst class"
    if "fault" in candidate:
        return f"{text}. {candidate['fault']}"
    if limits == Limits():
        return text
    return f"{text}: {'within' if limits.allow(candidate) else 'over'} the budget"
