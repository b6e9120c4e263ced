"""The one search: make each candidate that a strategy proposes, measure it, and pick the best."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from prunery.runs.limits import Limits
from prunery.runs.report.summary import costs_text
from prunery.runs.result import Candidate, stage_label
from prunery.terminal import say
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
    strategy: Strategy, limits: Limits, build: Callable[[Proposal], Candidate], announce: bool
) -> list[Candidate]:
    """The candidates to `pick` from. Only `build` knows of nets, pictures and training."""
    tried: list[Candidate] = []
    for proposal in strategy(tried):
        tried.append(candidate := build(proposal))
        if proposal.probe:
            continue
        if limits.bound_accuracy:
            candidate["fits"] = limits.allow(candidate)
        if announce:
            say(_announcement(candidate, limits))
    return list({each["name"]: each for each in tried if each["settled"]}.values())


def pick(candidates: Sequence[Candidate], limits: Limits) -> Candidate | None:
    """Within limits on accuracy the cheapest, and within others the most accurate. So it is too
    if none clears the limits on accuracy by its margin.

    If a time or a size is missed, it is the last candidate, so that the run can say by how much.
    """
    fitting = [each for each in candidates if limits.allow(each)]
    if not limits.bound_accuracy:
        return min(fitting or candidates[-1:], key=_loss, default=None)
    clear = [each for each in fitting if limits.points_over(each) + each.get("margin", 0) <= 1e-9]
    least = min((each["cost_kept"] for each in clear), default=0)
    cheapest = [each for each in clear if each["cost_kept"] <= _SAME_COST * least]
    return min(cheapest or fitting, key=_loss, default=None)


def _loss(candidate: Candidate) -> float:
    return candidate.get("val_loss", candidate["drop"])


def _announcement(candidate: Candidate, limits: Limits) -> str:
    text = (
        f"{stage_label(candidate['name'])}: {costs_text(candidate)}, "
        f"{0 - candidate['drop']:+.1f} points (standard error {candidate['drop_error']:.1f})"
    )
    if limits.max_class_drop is not None:
        text += f", {0 - candidate['class_drop']:+.1f} in the worst class"
    if "fault" in candidate:
        return f"{text}. {candidate['fault']}"
    if not (limits.bound_accuracy or limits.on_cost):
        return text
    return f"{text}: {'within' if limits.allow(candidate) else 'over'} the budget"
