"""From a torch module to the graph, by running it once and recording what it does."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from prunery.convert.arithmetic_rules import ARITHMETIC_RULES
from prunery.convert.layer_rules import LAYER_RULES
from prunery.convert.recorder import Call, Recorder
from prunery.convert.shadow import FOREIGN, IMAGES, Untraceable
from prunery.errors import PruneryError, UnsupportedModelError
from prunery.graph.graph import Graph
from prunery.graph.operations import GraphError
from prunery.models.surgery import evaluating

_RULES = LAYER_RULES | ARITHMETIC_RULES
_MOVES_DATA = frozenset(
    "cat stack clone index index_select flip roll repeat channel_shuffle pixel_unshuffle "
    "reflection_pad2d replication_pad2d upsample_nearest2d _upsample_nearest_exact2d".split()
)
_READS_ONLY_THE_SHAPE = frozenset(
    "zeros_like ones_like empty_like full_like new_zeros new_ones new_empty new_full".split()
)


class _Tracer(TorchDispatchMode):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self.recorder, self.shadows = recorder, recorder.shadows
        self.modules = [""]

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Otherwise torch imports its compiler, which takes seconds, to keep it out of here."""
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = func.overloadpacket.__name__
        if name in _READS_ONLY_THE_SHAPE or not any(
            map(self.shadows.follows, tree_leaves((args, kwargs)))
        ):
            return func(*args, **kwargs)
        try:
            return self._trace(func, name, args, kwargs)
        except (Untraceable, GraphError) as error:
            where = f"its layer {self.modules[-1]}" if self.modules[-1] else "its forward method"
            raise UnsupportedModelError(
                f"The model cannot be captured: {where} calls {name}, and {error}."
            ) from None

    def _trace(self, func: Any, name: str, args: Any, kwargs: Any) -> Any:
        shadows = self.shadows
        rule = _RULES.get(name.removesuffix("_"))
        if rule is None and name not in _MOVES_DATA:
            with self:
                result = func.decompose(*args, **kwargs)
            if result is not NotImplemented:
                return result
        if "out" in kwargs:
            raise Untraceable("out= is not supported")
        # `total += branch` may overwrite a stored operand, which the rule has still to read.
        overwrites = rule is not None and name.endswith("_") and not shadows.follows(args[0])
        operands = (args[0].clone(), *args[1:]) if overwrites else args
        result = func(*args, **kwargs)
        first, *others = tree_leaves(result)
        if rule is not None:
            codes = rule(self.recorder, _call(func, operands, kwargs, first))
            shadows.write(first, codes.reshape(first.shape), fresh=not overwrites)
            for indices in others:
                shadows.write(indices, torch.tensor(FOREIGN))
        elif name in _MOVES_DATA:
            shadows.write(first, func(*tree_map_only(Tensor, self._codes_or_index, args), **kwargs))
        elif name in ("copy_", "_to_copy") and first.is_floating_point():
            shadows.write(first, shadows.read(args[name == "copy_"]), fresh=name != "copy_")
        elif not isinstance(first, Tensor):
            raise Untraceable("so what it does next depends on the image")
        elif not (func.is_view or name == "_unsafe_view" or torch.Tag.inplace_view in func.tags):
            raise Untraceable("prunery has no such operation")
        return result

    def _codes_or_index(self, tensor: Tensor) -> Tensor:
        if tensor.is_floating_point():
            return self.shadows.read(tensor)
        if self.shadows.follows(tensor):
            raise Untraceable("its indices depend on the image")
        return tensor.cpu()


def _call(func: Any, args: Any, kwargs: Any, result: Tensor) -> Call:
    schema = func._schema.arguments
    values = {argument.name: argument.default_value for argument in schema}
    values |= {argument.name: value for argument, value in zip(schema, args, strict=False)} | kwargs
    return Call(x=values.pop(schema[0].name), result=result, **values)


@contextmanager
def _naming_layers(model: nn.Module, stack: list[str]) -> Iterator[None]:
    def leave(*_: object) -> None:
        stack.pop()

    with ExitStack() as hooks:
        for name, module in model.named_modules():
            if isinstance(module, torch.jit.ScriptModule):
                raise UnsupportedModelError("TorchScript cannot be captured. Give the nn.Module.")
            hooks.enter_context(
                module.register_forward_pre_hook(lambda *_, n=name: stack.append(n))
            )
            hooks.enter_context(module.register_forward_hook(leave))
        yield


def capture(model: nn.Module, example: Tensor) -> Graph:
    """The model in eval mode at the example's image size. The model is left as it was."""
    example = torch.as_tensor(example)
    if example.ndim != 4:
        raise PruneryError(
            f"The example must be a batch of images, NCHW, not {list(example.shape)}."
        )
    model = getattr(model, "_orig_mod", model)
    graph = Graph(list(example.shape[1:]))
    tracer = _Tracer(Recorder(model, graph))
    like = next(model.parameters(), torch.empty(0))
    # Inference mode hands over whole operations, such as `linear`, before they decompose.
    with evaluating(model), torch.inference_mode(), _naming_layers(model, tracer.modules):
        images = like.new_zeros(IMAGES, *graph.input_shape)
        tracer.shadows.write(images, tracer.shadows.codes(0))
        try:
            with tracer:
                output = model(images)
        except PruneryError:
            raise
        except Exception as error:  # The user's own code may raise anything.
            raise PruneryError(
                f"The model fails on images of shape {list(graph.input_shape)}: {error}"
            ) from error
        if not tracer.shadows.follows(output) or output.ndim not in (2, 4):
            raise UnsupportedModelError("The model must return one tensor of logits.")
        graph.flat_output = output.ndim == 2
        try:
            return graph.ending_at(tracer.recorder.image(output))
        except (Untraceable, GraphError) as error:
            raise UnsupportedModelError(
                f"The model's output cannot be captured: {error}."
            ) from None
