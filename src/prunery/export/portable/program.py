"""A model's program for export: in a tight arena, with plain tables or with packed ones."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from prunery.export.portable.packing import pack_step, unpacked_bytes
from prunery_runtime.engine.lowering.bands import in_bands
from prunery_runtime.engine.lowering.operations import lower
from prunery_runtime.engine.lowering.steps import Step
from prunery_runtime.engine.planning.calls import Part, Planner
from prunery_runtime.engine.planning.memory import Memory, plan_memory
from prunery_runtime.engine.planning.program import (
    Program,
    calls_of,
    ends_of,
    plan,
    planner_for,
    scratch_bytes,
)
from prunery_runtime.engine.planning.tight_memory import plan_tight_memory, shrinking_first
from prunery_runtime.engine.target import TARGETS
from prunery_runtime.errors import ModelFileError
from prunery_runtime.graph.model_file import ModelFile

# Every instruction set reads tables that were shaped for this one.
_SHAPE = TARGETS["avx2"]
# Their tables hold nothing but weights, which packing would hardly shrink.
_READ_IN_PLACE = ("dot", "linear")


@dataclass(frozen=True)
class PackedStep:
    """The calls count their tables from wherever `pieces` are unpacked: `size` bytes, for which
    the arena has room at `room`. A small device reads the `plain` tables where they are instead,
    if there are any."""

    calls: Part
    pieces: list[bytes]
    size: int
    room: int
    plain: bytes


class Portable:
    """Smaller `band_bytes` save memory, and take more calls."""

    def __init__(self, model: ModelFile, band_bytes: int = 16 << 10) -> None:
        self.is_integer = model.ranges is not None
        try:
            with np.errstate(over="ignore", invalid="ignore"):
                self.lowered = shrinking_first(
                    in_bands(lower(model.graph, model.ranges), band_bytes)
                )
            # The engine's own plan meets its limits, and serves to size the tables.
            loose = plan_memory(self.lowered)
        except ModelFileError as error:
            raise ModelFileError(f"The model is past a limit of the engine: {error}.") from None
        self._steps = self.lowered.steps[1:]
        rooms = [scratch_bytes(step) for step in self._steps]
        for number, step in enumerate(self._steps if self.is_integer else ()):
            if step.kernel not in _READ_IN_PLACE:
                rooms[number] += unpacked_bytes(self._alone(step, loose)[0], step)
        self.memory, clears = plan_tight_memory(self.lowered, [0, *rooms])
        self.clears = [clears[0] + clears[1], *clears[2:]]
        self.input, self.output = ends_of(self.lowered, self.memory)

    def _alone(self, step: Step, memory: Memory) -> tuple[Planner, Part]:
        planner = planner_for(self.lowered, memory, _SHAPE, cached=False)
        return planner, calls_of(planner, step, 1)[0]

    @cached_property
    def plain(self) -> Program:
        return plan(replace(self.lowered, steps=[*self.lowered.steps]), _SHAPE, 1, self.memory)

    @cached_property
    def packed(self) -> list[PackedStep]:
        steps = []
        for step in self._steps:
            planner, calls = self._alone(step, self.memory)
            pieces = pack_step(planner, step, getattr(calls[0].kernel, "group", 1))
            room = self.memory.scratch[int(step.out[0])] + scratch_bytes(step)
            plain = planner.join_tables().tobytes() if step.kernel in _READ_IN_PLACE else b""
            steps.append(PackedStep(calls, pieces, planner.size, room, plain))
        return steps
