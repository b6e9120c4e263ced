"""Keeping a tensor in 8 bits while it waits, as the input of a squeeze-and-excite gate must.

Each row of each channel has its own shift, so it is rounded about as finely as 8-bit weights are.
"""

from dataclasses import replace

from prunery.export.board.schedule import Schedule
from prunery.export.board.steps import LINEAR_KINDS, Kind, Step, Tensor

# Of the heaviest stretch: the stretches that are worth relieving, and the tensors.
_HEAVY_STRETCH, _HEAVY_TENSOR = 0.75, 0.25
# A shorter row would hardly shrink.
_LEAST_WIDTH = 4
_NEEDS_IT_AS_IT_IS = (Kind.NARROW, Kind.WIDEN, *LINEAR_KINDS)


def narrowed(steps: list[Step], schedule: Schedule) -> list[Step]:
    """With the whole tensors of the heaviest stretches in 8 bits, for their last readers."""
    peak, inserted = max(schedule.loads.values()), []
    before: dict[Step, list[Step]] = {step: [] for step in steps}
    swaps: dict[Step, dict[Tensor, Tensor]] = {step: {} for step in steps}
    after: dict[Step, Step] = {}
    for maker in steps:
        tensor = maker.out
        readers = [step for step in steps if tensor in step.inputs]
        late = [step for step in readers if step.kind != Kind.MEAN]
        is_whole = schedule.held[tensor] == tensor.height and tensor.shape[2] >= _LEAST_WIDTH
        if not (late and is_whole and tensor.words(tensor.height) >= _HEAVY_TENSOR * peak):
            continue
        heavy = max(schedule.loads[step] for step in (maker, *late)) >= _HEAVY_STRETCH * peak
        if heavy and not any(step.kind in _NEEDS_IT_AS_IT_IS for step in (maker, *readers)):
            narrow = Tensor(tensor.shape, tensor.exponents, row_words=tensor.shape[2] // 2 + 1)
            wide = Tensor(tensor.shape, tensor.exponents)
            after[maker] = Step(Kind.NARROW, maker.name, (tensor,), narrow)
            before[late[0]].append(Step(Kind.WIDEN, maker.name, (narrow,), wide))
            for step in late:
                swaps[step][tensor] = wide
    for step in steps:
        inputs, overwrites = (
            tuple(swaps[step].get(each, each) for each in tensors)
            for tensors in (step.inputs, step.may_overwrite)
        )
        inserted += [*before[step], replace(step, inputs=inputs, may_overwrite=overwrites)]
        inserted += [after[step]] if step in after else []
    return inserted
