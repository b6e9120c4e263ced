"""A model as a board runs it, and what that takes: RAM, flash and instructions."""

from collections.abc import Iterator
from functools import cached_property

from prunery.export.board.arena import Arena, plan_arena
from prunery.export.board.lowering import lower
from prunery.export.board.narrowing import narrowed
from prunery.export.board.rates import CODE_BYTES, RATES, STACK_BYTES
from prunery.export.board.schedule import Schedule, schedule
from prunery.export.board.steps import Function, Kind, Step, Tensor
from prunery.export.board.tables import Tables, tables_of
from prunery.export.board.work import Work, instructions_of, work_of
from prunery.export.frames.frames import frame_room_bytes
from prunery_runtime.graph.model_file import ModelFile

# 8 bits must save this share of the arena.
_WORTH_NARROWING, _MOST_NARROWINGS = 0.08, 3
_SHARED_CODE = {
    "filters": "pointwise conv",
    "stage": "conv depthwise",
    "linear": "masked_linear sparse_linear",
    "combine": "sum product",
}


class BoardProgram:
    def __init__(self, model: ModelFile) -> None:
        self.model, steps = model, lower(model)
        channels, _, width = model.graph.input_shape
        self.picture_words = (frame_room_bytes(model) + channels * width + 3) // 4
        self.steps, self.schedule, self.arena = tried = self._planned(steps)
        for _ in range(_MOST_NARROWINGS):
            if len(steps := narrowed(*tried[:2])) == len(tried[0]):
                break
            tried = self._planned(steps)
            if tried[2].size <= (1 - _WORTH_NARROWING) * self.arena.size:
                self.steps, self.schedule, self.arena = tried

    def _planned(self, steps: list[Step]) -> tuple[list[Step], Schedule, Arena]:
        found = schedule(steps, self.picture_words)
        return steps, found, plan_arena(steps, found, self.picture_words)

    @cached_property
    def tables(self) -> Tables:
        return tables_of(self.steps, self.schedule, self.arena)

    @property
    def kinds(self) -> set[Kind]:
        return {step.kind for step in self.steps}

    @property
    def functions(self) -> set[Function]:
        return {step.activation.function for step in self.steps}

    @property
    def arena_bytes(self) -> int:
        return 4 * self.arena.size

    @property
    def ram_bytes(self) -> int:
        return self.arena_bytes + STACK_BYTES

    @property
    def table_bytes(self) -> int:
        names = sum(len(each.encode(errors="replace")) + 8 for each in self.model.class_names)
        return self.tables.size + names

    @property
    def flash_bytes(self) -> int:
        return self.table_bytes + sum(CODE_BYTES[part] for part in self.code_parts)

    @property
    def code_parts(self) -> set[str]:
        """What model.c holds that another model's may lack."""
        preprocess = self.model.preprocess
        assert preprocess
        parts = {each.name.lower() for each in (*self.kinds, *self.functions)}
        parts |= {"fine"} if any(step.fine_bits for step in self.steps) else set()
        parts |= {"resize"} if preprocess.resize else set()
        parts |= {"filter"} if preprocess.resample not in (None, "bilinear") else set()
        shared = {name for name, users in _SHARED_CODE.items() if parts & set(users.split())}
        return parts | shared

    def work(self) -> Iterator[tuple[Step, Work]]:
        at_once = {call.step: call.rows for call in self.schedule.calls}
        return ((step, work_of(step, at_once[step])) for step in self.steps if step in at_once)

    def instructions(self, core: str) -> float:
        """For a picture that has the model's size."""
        return sum(instructions_of(work, RATES[core]) for _, work in self.work())

    def fullest(self) -> list[tuple[Step, int]]:
        """The steps whose outputs are held in the heaviest stretch, with the bytes of each."""
        loads, held = self.schedule.loads, self.schedule.held
        peak = max(loads.values())
        inside = [step for step in self.steps if loads[step] == peak]
        tensors: set[Tensor] = {t for step in inside for t in (step.out, *step.inputs)}
        sizes = [(s, 4 * s.out.words(held[s.out])) for s in self.steps if s.out in tensors]
        return sorted(sizes, key=lambda pair: -pair[1])
