"""From a file to a module, which is held against ONNX Runtime before anyone gets it."""

import re

import numpy as np
import torch
from torch import Tensor, nn

from prunery.importers.logit_error import TOLERANCE, logit_error
from prunery.importers.onnx.arithmetic_rules import ARITHMETIC_RULES
from prunery.importers.onnx.call import Call
from prunery.importers.onnx.fusions import fuse
from prunery.importers.onnx.layer_rules import LAYER_RULES
from prunery.importers.onnx.module import Interface, OnnxModel, Step, apply
from prunery.importers.onnx.movement_rules import MOVEMENT_RULES
from prunery.importers.onnx.network import MATRICES, WEIGHTED, Network, Values, resolve, run_file
from prunery.importers.onnx.reading import OnnxFile
from prunery.importers.onnx.window_rules import WINDOW_RULES
from prunery_runtime.errors import UnsupportedModelError
from prunery_runtime.images.preprocess import ImageShape

RULES = LAYER_RULES | WINDOW_RULES | ARITHMETIC_RULES | MOVEMENT_RULES
# For float16 files, and for pixels up to 255, which may be far outside a model's working range.
_ROUGH_TOLERANCE = 3e-2


@torch.no_grad()
def import_onnx(file: OnnxFile, size: int | tuple[int, int] | None = None) -> OnnxModel:
    """In eval mode. `size` is for a file that leaves its height and width free."""
    shape = file.shape(size)
    batches = _probes(file, shape)
    network, answers = resolve(file, batches, RULES)
    fuse(network)
    model = _assemble(network, shape)
    halves = any(each.dtype == np.float16 for each in network.stored.values())
    tolerances = [_ROUGH_TOLERANCE if halves else TOLERANCE] * 2 + [_ROUGH_TOLERANCE]
    # On pixels that are too large, a softmax turns the rounding of huge logits into any answer.
    answers[-1] = dict([next(iter(answers[-1].items()))])
    for images, expected, tolerance in zip(batches, answers, tolerances, strict=True):
        if not max(_gaps(model, images, expected).values(), default=0) <= tolerance:
            raise _mismatch_error(model, network, images, tolerance)
    return model


def _probes(file: OnnxFile, shape: ImageShape) -> list[np.ndarray]:
    """A batch of noise for each usual range of pixels."""
    draw, size = np.random.default_rng(0), (file.image.batch, *shape)
    batches = [draw.standard_normal(size), draw.random(size), draw.integers(0, 256, size)]
    if file.image.dtype == np.uint8:
        batches = [draw.integers(0, top, size) for top in (64, 256, 256)]
    return [each.astype(file.image.dtype).astype(np.float32) for each in batches]


def _assemble(network: Network, shape: ImageShape) -> OnnxModel:
    file, image = network.file, network.file.image
    ends = image.layout, image.name, tuple(network.outputs)
    recorded = file.classes, file.preprocess, file.blue_first
    model = OnnxModel(Interface(str(file.path), shape, *ends, *recorded))
    shapes = {image.name: (1, *network.shapes[image.name][1:])}
    read = {*network.outputs, *(name for node in network.nodes for name in node.inputs)} - {""}
    learned: set[str] = set()
    weighted = {node.name for node in network.nodes if node.op in WEIGHTED}
    for node in network.nodes:
        # A node within a layer's scope must not take that layer's name for a group.
        scope, _, op = node.name.rpartition(".")
        own = f"{scope}_{op}" if scope in weighted and node.op not in WEIGHTED else node.name
        call = Call(node, network, shapes, not learned.isdisjoint(node.inputs))
        layers, inputs = call.layers(RULES[node.op]), tuple(call.computed)
        for number, layer in enumerate(layers, 1):
            outputs = node.outputs if number == len(layers) else (f"{node.outputs[0]} ({number})",)
            name = _register(model, own + layer.suffix, layer.module.eval())
            blanks = (torch.zeros(1, *shapes[each], dtype=_type(call, each)) for each in inputs)
            try:
                results = apply(layer.module, layer.view, *blanks)
            except (RuntimeError, IndexError, ValueError):
                call.refuse(f"takes values of shape {list(call.shape)} in a way")
            if unmade := read.intersection(outputs[len(results) :]):
                call.refuse(f"has a further output, {min(unmade)!r}")
            shapes |= {n: tuple(x.shape[1:]) for n, x in zip(outputs, results, strict=False)}
            model.steps.append(Step(name, layer.view, inputs, outputs[: len(results)]))
            inputs = outputs
        if call.learned or node.op in MATRICES:
            learned.update(node.outputs)
    return model.eval()


def _type(call: Call, name: str) -> torch.dtype:
    return torch.bool if call.node.op == "Where" and name == call.node.inputs[0] else torch.float32


def _register(model: nn.Module, name: str, layer: nn.Module) -> str:
    """Put the layer at its dotted name, numbering any part of it that is taken."""
    *groups, last = [re.sub(r"\W+", "_", part) for part in name.split(".") if part] or ["layer"]
    parent, path = model, []
    for group in groups:
        # Only plain modules hold others: a hook on a layer must see that layer alone.
        while hasattr(parent, group) and type(getattr(parent, group)) is not nn.Module:
            group += "_"
        if not hasattr(parent, group):
            parent.add_module(group, nn.Module())
        parent = parent.get_submodule(group)
        path.append(group)
    free, number = last, 1
    while hasattr(parent, free):
        free, number = f"{last}_{number}", number + 1
    parent.add_module(free, layer)
    return ".".join([*path, free])


def _gaps(model: OnnxModel, images: np.ndarray, expected: Values) -> dict[str, float]:
    """For those values that have the same elements in the same order, whatever the batch."""
    made = {name for step in model.steps for name in step.outputs}
    found = model.values(torch.from_numpy(images), tuple(n for n in expected if n in made))
    return {
        name: logit_error(_rows(ours), _rows(torch.from_numpy(expected[name].astype(np.float32))))
        for name, ours in found.items()
        if len(images) == 1 or ours.shape[1:2] == (1,) or name in model.interface.outputs
    }


def _rows(value: Tensor) -> Tensor:
    return value.detach().double().reshape(1, -1)


def _mismatch_error(
    model: OnnxModel, network: Network, images: np.ndarray, tolerance: float
) -> UnsupportedModelError:
    in_file = {name for node in network.file.proto.graph.node for name in node.output}
    makers = {name: node for node in network.nodes for name in node.outputs if name in in_file}
    (expected,), _ = run_file(network.file, [images], [name for name in makers if name])
    gaps = _gaps(model, images, expected)
    name = next((name for name in gaps if not gaps[name] <= tolerance), network.outputs[0])
    advice = "Please report this."
    if network.batch > 1:
        advice = (
            f"Its batch is fixed at {network.batch}: export it with a batch of 1 or a free one."
        )
    return UnsupportedModelError(
        f"prunery's import of {network.file.path} does not give ONNX Runtime's answers. They "
        f"differ first at the {makers[name].op} at {makers[name].name}. {advice}"
    )
