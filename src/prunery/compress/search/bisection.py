"""Proposals for an accuracy budget, with any recipe: bisect its ladder of amounts."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial

from torch import Tensor

from prunery.compress.search.loop import Proposal
from prunery.runs.result import Candidate
from prunery.train.recipes.recipe import Context, Recipe


def bisect(
    settings: Recipe, context: Context, weights: Mapping[str, Tensor], tried: Sequence[Candidate]
) -> Iterator[Proposal]:
    """Each candidate is a whole run of the recipe, from the dense model."""
    ladder = settings.ladder(weights)
    while ladder:
        middle = len(ladder) // 2
        amount = ladder[middle]
        name = f"{settings.amount_name}-{amount}"
        kept = amount if settings.removes_filters else 1 - amount
        facts = {"stage": name, "amount": amount, "cost_kept": kept}
        yield Proposal(name, phases=partial(settings.at(amount).phases, context), facts=facts)
        ladder = ladder[middle + 1 :] if tried[-1]["fits"] else ladder[:middle]
