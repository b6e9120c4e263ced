"""A step's working memory, and the instructions that it is likely to take on a core."""

from collections.abc import Mapping

from prunery.export.board.steps import (
    DEPTHWISE_TILE,
    LINEAR_KINDS,
    TILE,
    Function,
    Kind,
    Step,
    tiles,
)
from prunery.export.board.weighted import depthwise_line_words

Work = dict[str, float]
# A depthwise layer stages as many pairs at once as fit in this many words, or else one.
_STAGED_WORDS = 384
_PER_VALUE = {
    Function.CLIP: "clipped",
    Function.LEAKY: "clipped",
    Function.HARDSWISH: "hardswish",
    Function.GATED: "curve",
    Function.CURVE: "curve",
}


def staging(step: Step, count: int) -> tuple[int, int, int]:
    """For a call that writes `count` rows: the pairs that are staged at once, the lines of each,
    and the words in a line. Staging adds the padding, and splits a strided row into its phases."""
    window = step.window
    if step.kind == Kind.CONV:
        return step.inputs[0].pairs, window.span(0) * window.phases, window.line_words(TILE)
    if step.kind != Kind.DEPTHWISE:
        return 0, 0, 0
    lines = ((count - 1) * window.stride[0] + window.span(0)) * window.phases
    words = depthwise_line_words(window, step.out.shape[2])
    return max(1, min(step.out.pairs, _STAGED_WORDS // (lines * words))), lines, words


def work_of(step: Step, count: int) -> Work:
    """How often each part of its kernel runs, if each call goes through `count` rows."""
    channels, height, width = step.out.shape
    calls, values, parts = step.rows // count, channels * height * width, 1 + bool(step.fine_bits)
    weights, entries, jumps = step.counts
    work: Work = {"call": calls}
    pairs, lines, words = staging(step, count)
    runs = calls
    if step.kind in (Kind.POINTWISE, Kind.CONV):
        passes = calls * tiles(count * width)
        if step.kind == Kind.CONV:
            runs = passes = height * tiles(width)
            work |= _staged(passes, lines, pairs, words)
        work |= {"filter": channels * runs, "tile": channels * passes * parts, "finished": values}
        work |= {"entry": entries * passes, "weight": weights * passes, "jump": jumps * passes}
    elif step.kind == Kind.DEPTHWISE:
        passes, groups = height * tiles(width, DEPTHWISE_TILE), tiles(step.out.pairs, pairs)
        # Padding is not copied.
        real = min(lines, step.inputs[0].height * step.window.phases)
        across = step.inputs[0].shape[2] / step.window.stride[1]
        work |= _staged(calls * groups, real, step.out.pairs / groups, across)
        work |= {"pair": step.out.pairs * calls, "pair_tile": step.out.pairs * passes * parts}
        work |= {"tap": entries * passes, "finished": values}
    elif step.kind in LINEAR_KINDS:
        form = "masked" if step.kind == Kind.MASKED_LINEAR else "gapped"
        work |= {"output": channels * parts, form: weights}
        work |= {"mask": entries} if step.kind == Kind.MASKED_LINEAR else {}
    elif step.kind == Kind.LARGEST:
        rows, columns = step.window.size
        work |= {"compared": values * rows * columns, "pooled": values * rows}
    elif step.kind == Kind.MEAN:
        inputs = channels * step.rows * step.inputs[0].shape[2]
        work |= {"mean_run": channels * calls, "mean": inputs, "divided": channels}
    else:
        # A narrowed row has a shift of its own.
        lengths = calls if step.kind in (Kind.SUM, Kind.PRODUCT) else height
        work |= {step.kind.name.lower(): values, "run": channels * lengths}
    if function := _PER_VALUE.get(step.activation.function):
        work |= {function: values, "activated": channels * runs}
    return work


def _staged(times: int, lines: int, pairs: float, words: float) -> Work:
    lines *= times
    return {
        "stage": times,
        "line": lines,
        "pair_line": lines * pairs,
        "word": lines * pairs * words,
    }


def instructions_of(work: Mapping[str, float], rates: Mapping[str, float]) -> float:
    return sum(rates[part] * count for part, count in work.items())
