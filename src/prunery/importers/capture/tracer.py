"""Seeing each of torch's operations as it runs, and handing it to its rule."""

from contextlib import AbstractContextManager
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from prunery.importers.capture.arithmetic_rules import ARITHMETIC_RULES
from prunery.importers.capture.attention_rules import ATTENTION_RULES, continued, joined_tokens
from prunery.importers.capture.layer_rules import LAYER_RULES
from prunery.importers.capture.recorder import Arguments, Recorder
from prunery.importers.capture.rewrites import REWRITES
from prunery.importers.capture.shadow import FOREIGN, Branching, Untraceable

_RULES = LAYER_RULES | ARITHMETIC_RULES | ATTENTION_RULES
_MOVES_DATA = frozenset(
    "cat stack clone index index_select flip roll repeat channel_shuffle pixel_shuffle "
    "pixel_unshuffle reflection_pad2d replication_pad2d upsample_nearest2d "
    "_upsample_nearest_exact2d im2col".split()
)
_READS_ONLY_THE_SHAPE = frozenset(
    "zeros_like ones_like empty_like full_like rand_like randn_like "
    "new_zeros new_ones new_empty new_full".split()
)
# Where torch's inner name for an operation is not the one that users write.
_AS_WRITTEN = {
    "im2col": "unfold",
    "col2im": "fold",
    "grid_sampler": "grid_sample",
    "upsample_linear1d": "interpolate in linear mode",
    "upsample_bilinear2d": "interpolate in bilinear mode",
    "upsample_bilinear2d_aa": "interpolate in bilinear mode",
    "upsample_bicubic2d": "interpolate in bicubic mode",
    "upsample_bicubic2d_aa": "interpolate in bicubic mode",
}


class Tracer(TorchDispatchMode):
    """`operation` is the last that the model itself called, whatever that was broken up into."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self.recorder, self.shadows = recorder, recorder.shadows
        self.operation, self.depth, self.drew_random = "", 0, False

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Otherwise torch imports its compiler, which takes seconds, to keep it out of here."""
        return False

    def paused(self) -> AbstractContextManager[object]:
        return _disable_current_modes()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name, operands = func.overloadpacket.__name__, tree_leaves((args, kwargs))
        if name in _READS_ONLY_THE_SHAPE or not any(map(self.shadows.follows, operands)):
            self.drew_random |= torch.Tag.nondeterministic_seeded in func.tags
            result = func(*args, **kwargs)
            self.recorder.note_origin(result, operands)
            return result
        if not self.depth:
            bare = name.strip("_").removeprefix("linalg_").removeprefix("fft_")
            self.operation = _AS_WRITTEN.get(bare, bare)
        self.depth += 1
        try:
            return self._trace(func, name, args, kwargs)
        finally:
            self.depth -= 1

    def _trace(self, func: Any, name: str, args: Any, kwargs: Any) -> Any:
        shadows, plain_name = self.shadows, name.removesuffix("_")
        computes = plain_name in _RULES or plain_name in REWRITES
        if not computes and name not in _MOVES_DATA:
            with self:
                result = func.decompose(*args, **kwargs)
            if result is not NotImplemented:
                return result
        if "out" in kwargs:
            raise Untraceable("out= is not supported")
        # `total += branch` may overwrite a stored operand, which the rule has still to read.
        overwrites = computes and name.endswith("_") and not shadows.follows(args[0])
        operands = (args[0].clone(), *args[1:]) if overwrites else args
        result = func(*args, **kwargs)
        first = tree_leaves(result)[0]
        if computes:
            codes = self._compute(plain_name, self._arguments(func, operands, kwargs, first))
            # Results that have no codes are indices.
            for each, its in zip_longest(tree_leaves(result), codes):
                its = torch.tensor(FOREIGN) if its is None else its.reshape(each.shape)
                shadows.write(each, its, fresh=not overwrites)
        elif name == "cat" and (tokens := joined_tokens(self.recorder, *args)) is not None:
            shadows.write(first, tokens)
        elif name in _MOVES_DATA:
            read = self.recorder.joinable if name == "cat" else self._codes_or_index
            shadows.write(first, func(*tree_map_only(Tensor, read, args), **kwargs))
        elif name in ("copy_", "_to_copy") and first.is_floating_point():
            shadows.write(first, shadows.read(args[name == "copy_"]), fresh=name != "copy_")
        elif not isinstance(first, Tensor):
            raise Branching("so what it does next depends on the image")
        elif not (func.is_view or name == "_unsafe_view" or torch.Tag.inplace_view in func.tags):
            raise Untraceable("prunery has no such operation")
        return result

    def _compute(self, name: str, call: Arguments) -> list[Tensor]:
        read = (each for field, each in vars(call).items() if field != "result")
        if name not in ("bmm", "einsum") and any(map(self.recorder.holds_scores, read)):
            return [continued(name, self.recorder, call)]
        if name in _RULES:
            try:
                return [_RULES[name](self.recorder, call)]
            except Untraceable:
                if name not in REWRITES:
                    raise
        with self:
            rewritten = REWRITES[name](call)
        return [self.shadows.read(each) for each in tree_leaves(rewritten)]

    def _codes_or_index(self, tensor: Tensor) -> Tensor:
        if tensor.is_floating_point():
            return self.shadows.read(tensor)
        if self.shadows.follows(tensor):
            raise Untraceable("its indices depend on the image")
        return tensor.cpu()

    def _arguments(self, func: Any, args: Any, kwargs: Any, result: Tensor) -> Arguments:
        schema = func._schema.arguments
        values = {argument.name: argument.default_value for argument in schema}
        values |= {each.name: value for each, value in zip(schema, args, strict=False)} | kwargs
        call = Arguments(x=values.pop(schema[0].name), result=result, follows=self.shadows.follows)
        vars(call).update(values)
        return call
