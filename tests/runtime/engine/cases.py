import itertools

import llvmlite.binding as llvm
import torch

from prunery.compress.quantization.calibrate import calibrate
from prunery.compress.quantization.int16 import to_int16
from prunery.importers.capture.capture import capture
from prunery_runtime.engine.running import jit
from prunery_runtime.graph.model_file import ModelFile, write_model
from prunery_runtime.graph.shrink import shrink
from tests.helpers import relative_error
from tests.nets import random_model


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
