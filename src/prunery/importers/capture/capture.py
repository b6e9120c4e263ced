"""From a torch module to the graph, by running it once and recording what it does."""

import copy
import re
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor, nn

from prunery.export.to_torch import node_outputs, to_torch
from prunery.importers.capture.recorder import Recorder
from prunery.importers.capture.shadow import IMAGES, Untraceable
from prunery.importers.capture.tracer import Tracer
from prunery.importers.logit_error import TOLERANCE, logit_error
from prunery.importers.models.answers import answers, running
from prunery.importers.models.outputs import Classifier, Watch, find_scores
from prunery_runtime.errors import PruneryError, UnsupportedModelError
from prunery_runtime.graph.checks import GraphError
from prunery_runtime.graph.fold import fold
from prunery_runtime.graph.graph import Graph

Observer = Callable[[str, object], None]
_LIBRARIES = ("torch", "prunery", "prunery_runtime")
_PAST_A_LIMIT = "Try smaller images, or another model."


def capture(model: nn.Module, example: Tensor, classes: int | None = None) -> Graph:
    """The model in eval mode at the example's image size. The model is left as it was."""
    example = torch.as_tensor(example)
    if example.ndim != 4:
        raise PruneryError(
            f"The example must be a batch of images, NCHW, not {list(example.shape)}."
        )
    graph = Graph(list(example.shape[1:]))
    tracer = Tracer(Recorder(model, graph))
    output = _trace(model, tracer, torch.zeros(IMAGES, *graph.input_shape), lambda *_: None)
    scores = find_scores(output, classes)
    if not tracer.shadows.follows(scores):
        raise UnsupportedModelError(
            "The model's output does not follow from the image by torch's operations. Keep NumPy, "
            "tolist() and torch.tensor() out of its forward method."
        )
    graph.flat_output = scores.ndim != 4
    try:
        with torch.inference_mode():
            if scores.shape[:1] != (IMAGES,):
                raise Untraceable("it does not have one row for each image")
            codes = tracer.shadows.read(scores)
            codes = codes.reshape(IMAGES, -1, 1, 1) if graph.flat_output else codes
            graph = graph.ending_at(tracer.shadows.node(codes))
    except (Untraceable, GraphError) as error:
        raise UnsupportedModelError(
            f"prunery cannot take this model's output: {error}. Have it return one row of class "
            "scores for each image."
        ) from None
    graph.returned_shape = tuple(scores.shape[1:])
    return graph


def first_differing_layer(model: nn.Module, images: Tensor) -> str:
    """The first layer whose output on these images is not what its capture gives."""
    tracer = Tracer(Recorder(model, Graph(list(images.shape[1:]))))
    shadows, traced, actual = tracer.shadows, [], []

    def note_codes(name: str, output: object) -> None:
        with tracer.paused():
            follows = shadows.follows(output) and not tracer.recorder.holds_scores(output)
            traced.append((name, shadows.read(cast(Tensor, output)).clone() if follows else None))

    def note_values(name: str, output: object) -> None:
        batched = isinstance(output, Tensor) and output.shape[:1] == (len(images),)
        actual.append((name, cast(Tensor, output)[-IMAGES:].cpu().clone() if batched else None))

    _trace(model, tracer, torch.zeros_like(images[:IMAGES]), note_codes)
    with _following_layers(model, [], note_values):
        answers(model, images)
    outputs = node_outputs(tracer.recorder.graph, images[-IMAGES:])
    for (name, codes), (other, values) in zip(traced, actual, strict=False):
        if name != other:
            return _place(other)
        if codes is None or values is None:
            continue
        if logit_error(shadows.look_up(codes, outputs), values.double()) > TOLERANCE:
            return _place(name)
    return _place("")


def _place(layer: str) -> str:
    return f"its layer {layer}" if layer else "its forward method"


def _users_line(error: Exception) -> str:
    """The last line to run that is neither torch's nor prunery's."""
    lines = [
        f" ({Path(frame.f_code.co_filename).name}, line {line})"
        for frame, line in traceback.walk_tb(error.__traceback__)
        if frame.f_globals.get("__name__", "").partition(".")[0] not in _LIBRARIES
    ]
    return lines[-1] if lines else ""


def _trace(model: nn.Module, tracer: Tracer, images: Tensor, observe: Observer) -> object:
    like = next((each for each in model.parameters() if each.is_floating_point()), images)
    layers = [""]
    # Inference mode hands over whole operations, such as `linear`, before they decompose.
    with (
        running(model, list(images.shape[1:])),
        torch.inference_mode(),
        _following_layers(model, layers, observe),
    ):
        images = images.to(like.device, like.dtype, copy=True)
        tracer.shadows.write(images, tracer.shadows.codes(0))
        try:
            with tracer, Watch() as watch:
                output = model(images)
        except (Untraceable, GraphError) as error:
            cause = re.sub(r"^node \d+ \(.*?\): ", "", str(error))
            cure = error.cure if isinstance(error, Untraceable) else _PAST_A_LIMIT
            if tracer.drew_random:
                cure = "It draws random numbers in eval mode: draw them only if self.training."
            raise UnsupportedModelError(
                f"prunery cannot take this model: {_place(layers[-1])} calls {tracer.operation}"
                f"{_users_line(error)}, and {cause}. {cure}"
            ) from None
        except RuntimeError as error:
            where = f"{_place(layers[-1])}{_users_line(error)}"
            # If the model fails on its own too, that is the error to show.
            model(torch.zeros_like(images))
            raise UnsupportedModelError(
                f"prunery cannot take this model: it cannot follow {where}. {Untraceable.cure}"
            ) from None
    watch.warn_of_dropout()
    return output


@contextmanager
def _following_layers(model: nn.Module, stack: list[str], observe: Observer) -> Iterator[None]:
    def leave(_module: nn.Module, _inputs: Any, output: object) -> None:
        observe(stack.pop(), output)

    with ExitStack() as hooks:
        for name, module in model.named_modules():
            if isinstance(module, torch.jit.ScriptModule):
                raise UnsupportedModelError(
                    f"prunery cannot take this model: {f'its layer {name}' if name else 'it'} is "
                    "TorchScript, whose steps are hidden. Give the nn.Module as it was before "
                    "torch.jit, or export it with torch.onnx.export and give that file."
                )
            hooks.enter_context(
                module.register_forward_pre_hook(lambda *_, n=name: stack.append(n))
            )
            hooks.enter_context(module.register_forward_hook(leave))
        yield


def frozen_copy(model: nn.Module, example: Tensor) -> nn.Module:
    """The model's logits in eval mode with BatchNorm folded, on the example's device."""
    if isinstance(model, Classifier):
        model = copy.copy(model)
        model.keeps_ending = False
    frozen = to_torch(fold(capture(model, example))).requires_grad_(False)
    return frozen.to(example.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
