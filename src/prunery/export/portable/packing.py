"""A step's tables in about the room that the model file gives them. `unpack.c` is the reader.

A packed step is the size of its tables, then fields, each a column of some table, and then the
entries of an int16 sum as gaps and 8-bit codes. Numbers are little-endian groups of seven bits.
"""

from collections.abc import Iterator

import numpy as np

from prunery_runtime.engine.lowering.geometry import INT16
from prunery_runtime.engine.lowering.matrices import SparseMatrix
from prunery_runtime.engine.lowering.steps import Step, Sums
from prunery_runtime.engine.planning.calls import Planner, records
from prunery_runtime.engine.planning.sums_calls import column_offsets, stored_as
from prunery_runtime.graph.tensors import STEP_FACTORS

# A value is told as its difference from the one this far back: 4 phases, or 9 or 49 taps.
_LAGS = (0, 1, 2, 4, 9, 49)
# Longer ones are weights.
_LONGEST_PATTERNED_FIELD = 1 << 16
# A weight is (((code * factor << 11) >> row's shift + column's) + 1) >> 1. A row has a factor and
# a shift for each side of the seam.
_ROW = np.dtype([("count", "i4"), ("factors", "i2", (2,)), ("shifts", "i2", (2,))])
_COLUMN = np.dtype([("offset", "i4"), ("shift", "i4")])


def unpacked_bytes(planner: Planner, step: Step) -> int:
    """The room for a step's tables, and for those from which its entries are made."""
    if not _is_coded(step):
        return planner.size
    assert isinstance(step, Sums)
    return planner.size + 8 + len(step.out) * _ROW.itemsize + len(step.planes) * _COLUMN.itemsize


def pack_step(planner: Planner, step: Step, group: int) -> list[bytes]:
    """`planner` holds this step's tables alone. Each piece has its own kind of byte."""
    entries = [_numbers([0])]
    if _is_coded(step):
        assert isinstance(step, Sums)
        entries = _entries(planner, step, group)
    fields = [
        _field(start + offset, table.itemsize, values)
        for start, table in planner.tables
        for offset, values in _columns(table)
        if values.any()
    ]
    return [_numbers([planner.size, len(fields)]) + b"".join(fields), *entries]


def _is_coded(step: Step) -> bool:
    return step.kernel == "sparse" and step.geometry.number == INT16


def _numbers(values: np.ndarray | list[int]) -> bytes:
    groups = np.asarray(values, np.uint32)[:, None] >> np.arange(0, 35, 7, dtype=np.uint32)
    more = groups >> 7 > 0
    present = np.insert(more[:, :-1], 0, True, axis=1)
    return (groups & 127 | more << 7)[present].astype(np.uint8).tobytes()


def _columns(table: np.ndarray, start: int = 0) -> Iterator[tuple[int, np.ndarray]]:
    """Each number of a record, as integers, with its offset in the record."""
    if table.ndim > 1:
        for n in range(table.shape[1]):
            yield from _columns(table[:, n], start + n * table.itemsize)
    elif table.dtype.fields:
        for name, (_, offset, *_) in table.dtype.fields.items():
            yield from _columns(table[name], start + offset)
    else:
        yield start, table.view(f"i{table.itemsize}")


def _field(start: int, stride: int, values: np.ndarray) -> bytes:
    """A difference that comes twice running is followed by how many more times it comes."""
    options = []
    for lag in _LAGS if len(values) <= _LONGEST_PATTERNED_FIELD else (0,):
        changes = values.copy()
        changes[lag:] -= values[:-lag] if lag else 0
        changes = changes.astype(np.int64)
        folded = changes << 1 ^ changes >> 63
        firsts = np.flatnonzero(np.diff(folded, prepend=-1))
        runs = np.diff(firsts, append=len(folded))
        told = np.stack([folded[firsts], folded[firsts], runs - 2], 1)
        told = told[np.stack([runs > 0, runs > 1, runs > 1], 1)]
        options.append(
            _numbers([start, values.itemsize, stride, len(values), lag]) + _numbers(told)
        )
    return min(options, key=len)


def _entries(planner: Planner, step: Sums, group: int) -> list[bytes]:
    """Takes the table of entries from `planner`, and leaves it those of rows and columns."""
    start, _ = planner.tables.pop()
    assert isinstance(step.matrix, SparseMatrix)
    matrix = step.matrix.in_groups(1)
    # A weight that is applied in equal parts is told once.
    key = matrix.rows.astype(np.int64) * len(step.planes) + matrix.columns
    firsts = np.flatnonzero(np.diff(key, prepend=-1))
    halvings = np.log2(np.diff(firsts, append=len(key))).astype(np.int32)
    rows, columns, values = (a[firsts] for a in (matrix.rows, matrix.columns, matrix.values))
    shifts, owners = 1 - np.frexp(planner.scales[step.planes])[1], 2 * rows + (columns >= step.seam)
    exact = np.ldexp(values.astype(float), halvings + shifts[columns])
    found = _codes(exact, owners, 2 * len(step.out))
    if found is None:
        # Not rounded to 8 bits, or not only that: the final weights are the codes.
        ones = np.ones(2 * len(step.out), int)
        found, shifts = (stored_as(values, INT16), 16 * ones, -4 * ones), 0 * shifts
    codes, factors, exponents = found
    by_row = {"factors": factors.reshape(-1, 2), "shifts": 10 - exponents.reshape(-1, 2)}
    counts = np.bincount(rows, minlength=len(step.out))
    row_table, _ = planner.store(records(_ROW, len(counts), count=counts, **by_row))
    by_column = records(_COLUMN, len(shifts), offset=column_offsets(planner, step), shift=shifts)
    steps = columns - np.where(np.diff(rows, prepend=-1) > 0, -1, np.roll(columns, 1))
    gaps = _gaps(steps, halvings)
    header = [len(counts), row_table, planner.store(by_column)[0], start, step.seam, group]
    return [_numbers([*header, codes.itemsize, len(gaps)]), gaps, codes.tobytes()]


def _codes(weights: np.ndarray, owners: np.ndarray, count: int) -> tuple[np.ndarray, ...] | None:
    """8-bit codes, and for each owner a factor and an exponent of 2, whose product is exact."""
    codes, factors, exponents = np.zeros(len(weights)), np.zeros(count, int), np.zeros(count, int)
    for factor in STEP_FACTORS:
        fractions, powers = np.frexp(weights / factor)
        whole = np.ldexp(fractions, 53).astype(np.int64)
        lowest_bits, least = powers - 54 + np.frexp(whole & -whole)[1], np.full(count, 1000)
        np.minimum.at(least, owners[whole != 0], lowest_bits[whole != 0])
        least[least == 1000] = 0
        tried = np.ldexp(weights / factor, -least[owners])
        fits = np.bincount(owners[np.abs(tried) > 127], minlength=count) == 0
        fits &= factors == 0
        codes = np.where(fits[owners], tried, codes)
        factors[fits], exponents[fits] = factor, least[fits]
    return (codes.astype(np.int8), factors, exponents) if factors.all() else None


def _gaps(steps: np.ndarray, halvings: np.ndarray) -> bytes:
    """A step of columns from 1 to 254 is one byte, and each 255 before it adds 254. A 0 before
    those is followed by the halvings of a weight that is applied in parts."""
    skips, last = np.divmod(steps - 1, 254)
    lengths = 2 * (halvings > 0) + skips + 1
    ends = np.cumsum(lengths)
    gaps = np.full(lengths.sum(), 255, np.uint8)
    marks = (ends - lengths)[halvings > 0]
    gaps[ends - 1], gaps[marks], gaps[marks + 1] = last + 1, 0, halvings[halvings > 0]
    return gaps.tobytes()
