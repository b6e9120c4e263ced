"""Dropping work channel by channel. At high sparsity the time is in activations, not weights."""

from dataclasses import replace

import numpy as np

from prunery_runtime.engine.lowering.steps import ZERO, Lowered, Step, Sums


def simplify(lowered: Lowered) -> Lowered:
    steps = _skip_idle_residuals(lowered.steps, lowered.plane_count)
    return replace(lowered, steps=_without_dead_rows(steps, lowered.plane_count))


def _skip_idle_residuals(steps: list[Step], plane_count: int) -> list[Step]:
    """Let a residual be read from before the blocks that have no weight for its channel.

    Such a block only adds a bias and clips below, and any number of those in a row come to
    max(x, floor) + shift. The skipped planes then die, unless a convolution reads them.
    """
    origin = np.arange(plane_count)
    shift = np.zeros(plane_count, np.float32)
    floor = np.full(plane_count, -np.inf, np.float32)
    read_whole = np.zeros(plane_count, bool)
    for step in steps:
        read_whole[
            step.planes[step.matrix.used_columns] if isinstance(step, Sums) else step.reads()
        ] = True
    rewritten = []
    for step in steps:
        if isinstance(step, Sums):
            old = step.residual
            step = replace(
                step, residual=origin[old], floor=floor[old], bias=step.bias + shift[old]
            )
            if step.high == np.inf and not step.function:
                idle = (
                    (step.matrix.row_counts == 0) & (step.residual != ZERO) & ~read_whole[step.out]
                )
                origin[step.out[idle]] = step.residual[idle]
                shift[step.out[idle]] = step.bias[idle]
                floor[step.out[idle]] = np.maximum(step.floor, step.low - step.bias)[idle]
        rewritten.append(step)
    return rewritten


def _without_dead_rows(steps: list[Step], plane_count: int) -> list[Step]:
    needed = np.zeros(plane_count, bool)
    needed[steps[0].out] = needed[steps[-1].out] = True
    kept = []
    for step in reversed(steps):
        rows = np.flatnonzero(needed[step.out])
        if len(rows):
            kept.append(step if len(rows) == len(step.out) else step.select(rows))
            needed[kept[-1].reads()] = True
    return kept[::-1]
