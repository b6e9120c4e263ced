"""A layer's weights as the lists that the inner loops of templates/sums.c walk through."""

import numpy as np

from prunery.export.board.steps import Counts, Kind, UnfitError

# A gap is a signed byte for the Cortex-M4's multiply, and a jump is a signed pair of bytes.
_LONGEST_GAP, _LONGEST_JUMP = 127, 32767
_LONGEST_LINEAR_GAP = 255


def pair_entries(codes: np.ndarray, line_words: int = 0) -> tuple[bytes, Counts]:
    """`codes` are by list, column, line and channel of a pair. A pair's pixels start at the word
    line * `line_words` + column.

    An entry is three bytes: a weight, a gap in lines, and the other weight. With no gap, the
    weights' bytes are a jump in words to the next column, and a jump of 0 ends the list.
    """
    lists, columns, lines = np.nonzero(codes.any(3))
    starts = np.diff(lists, prepend=-1) > 0
    last_column = np.where(starts, 0, np.roll(columns, 1))
    last_line = np.where(starts, -1, np.roll(lines, 1))
    jumps = columns != last_column
    gaps = np.where(jumps, 1, lines - last_line)
    fillers, last_gap = np.divmod(gaps - 1, _LONGEST_GAP)
    places = np.cumsum(1 + jumps + fillers) - 1 + lists
    total = len(lists) + int(jumps.sum() + fillers.sum())
    entries = np.zeros((total + len(codes), 3), np.uint8)
    entries[:, 1] = _LONGEST_GAP
    lengths = np.bincount(lists, 1 + jumps + fillers, len(codes)).astype(int)
    entries[np.cumsum(lengths + 1) - 1, 1] = 0
    weights = codes[lists, columns, lines]
    entries[places] = np.stack([weights[:, 0], last_gap + 1, weights[:, 1]], 1) & 255
    words = ((lines - 1 - last_line) * line_words + columns - last_column)[jumps]
    if np.abs(words).max(initial=0) > _LONGEST_JUMP:
        raise UnfitError("a window over too many channels")
    entries[places[jumps] - 1] = np.stack([words, 0 * words, words >> 8], 1) & 255
    counts = Counts(int(np.count_nonzero(weights)), total - int(jumps.sum()), int(jumps.sum()))
    return entries.tobytes(), counts


def linear_entries(codes: np.ndarray) -> tuple[Kind, bytes, Counts]:
    """`codes` are by list and input, in the shorter of two forms."""
    forms = {Kind.MASKED_LINEAR: _masked(codes), Kind.SPARSE_LINEAR: _gapped(codes)}
    kind = min(forms, key=lambda each: len(forms[each]))
    weights = int(np.count_nonzero(codes))
    return kind, forms[kind], Counts(weights, len(forms[kind]) - weights)


def _masked(codes: np.ndarray) -> bytes:
    """For each eight inputs, a bit each, and then the weights of those whose bit is set."""
    eights = np.pad(codes, ((0, 0), (0, -codes.shape[1] % 8))).reshape(-1, 8)
    masks = np.packbits(eights != 0, 1, bitorder="little")
    present = np.insert(eights != 0, 0, True, axis=1)
    return np.hstack([masks, (eights & 255).astype(np.uint8)])[present].tobytes()


def _gapped(codes: np.ndarray) -> bytes:
    """A gap and a weight, again and again, and then a gap of 0."""
    lists, inputs = np.nonzero(codes)
    gaps = inputs - np.where(np.diff(lists, prepend=-1) > 0, -1, np.roll(inputs, 1))
    fillers, last_gap = np.divmod(gaps - 1, _LONGEST_LINEAR_GAP)
    entries = np.tile(np.array([_LONGEST_LINEAR_GAP, 0], np.uint8), (len(lists) + fillers.sum(), 1))
    entries[np.cumsum(1 + fillers) - 1] = np.stack([last_gap + 1, codes[lists, inputs]], 1) & 255
    ends = np.cumsum(np.bincount(lists, 1 + fillers, len(codes)).astype(int))
    return np.insert(entries.ravel(), 2 * ends, 0).tobytes()
