import itertools
from dataclasses import replace

import llvmlite.binding as llvm
import torch

from prunery.compress.quantization.byte_inputs import dot_layers
from prunery.compress.quantization.calibrate import calibrate
from prunery.compress.quantization.int16 import to_int16
from prunery.importers.capture.capture import capture
from prunery_runtime.engine.running import jit
from prunery_runtime.graph.model_file import ModelFile, read_model, write_model
from prunery_runtime.graph.shrink import shrink
from tests.helpers import relative_error
from tests.nets import random_depthwise_model, random_model


@torch.no_grad()
def live_model(number):
    """A random model whose zeros have left a path: each image gets a clearly different answer.

    Otherwise shrinking leaves a constant, and no kernel is tested.
    """
    for seed in itertools.count(1000 * number):
        model, images = random_model(seed)
        outputs = model(images)
        if relative_error(outputs.roll(1, 0), outputs) > 0.02:
            return model, images


def saved_as_int16(model, images, path="m", every_other_in_float32=False):
    graph = shrink(capture(model, images))
    convs = [n for n, node in enumerate(graph.nodes) if node.op == "conv"]
    in_float = convs[::2] if every_other_in_float32 else ()
    write_model(to_int16(ModelFile(graph), calibrate(graph, [images]), in_float32=in_float), path)
    return path


def assembly(kernels, target):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    module = jit.build_module(list(dict.fromkeys(kernels)), target, with_drivers=True)
    module.verify()
    return jit.target_machine(target).emit_assembly(module)


def depthwise_file(seed, path="m"):
    """An int16 model, in which every second seed has 8-bit inputs wherever it can."""
    model, images = random_depthwise_model(seed)
    saved = read_model(saved_as_int16(model, images, path), keep_sparse=True)
    layers = frozenset(dot_layers(saved) if seed % 2 else ())
    write_model(replace(saved, ranges=replace(saved.ranges, byte_inputs=layers)), path)
    return path, images.numpy()
