"""int8 that gives the float model's answers, with the layers that would change them in float32."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import onnx

from prunery.compress.peers import onnx_runtime
from prunery.compress.quantization.agreement import (
    FloatReference,
    QuantizationError,
    Samples,
    Tolerances,
    growing_counts,
)
from prunery.compress.quantization.calibrate import calibrate, sensitivities
from prunery.compress.quantization.headroom import in_other_light
from prunery.compress.quantization.int8 import static_int8
from prunery.compress.quantization.int16 import layer_names, weight_noise
from prunery.export.to_onnx import layer_nodes, to_onnx
from prunery_runtime.graph.graph import Graph
from prunery_runtime.graph.model_file import ModelFile

# Plain int8 that costs a ResNet no accuracy still moves an odd image by 50 points.
TOLERANCES = Tolerances(lost=1, changed=5, mean_move=4, largest_move=60, logit_error=0.5)
# With more of its weights in float32, a file is not what int8 was asked for.
_MOST_IN_FLOAT = 0.5


@dataclass(frozen=True)
class Int8:
    proto: onnx.ModelProto
    logit_error: float
    in_float32: list[str]


def quantize_int8(model: ModelFile, samples: Samples) -> Int8:
    """Plain static int8 if that answers as float32 does, else ever less of the model."""
    proto, calibration = to_onnx(model), samples.calibration
    reference = FloatReference(model, onnx_runtime(proto), samples, TOLERANCES)
    names = layer_nodes(model.graph, proto)

    def attempts() -> Iterator[tuple[onnx.ModelProto, list[int]]]:
        yield static_int8(proto, calibration()), []
        images = list(calibration())
        images.append(in_other_light(images[0], model.preprocess, seed=0))
        yield static_int8(proto, images), []
        noisiest = _noisiest(model.graph, images)
        for count in (0, *growing_counts(len(noisiest))):
            kept = noisiest[:count]
            yield static_int8(proto, images, [names[number] for number in kept]), kept

    for candidate, kept in attempts():
        agreement = reference.judge(onnx_runtime(candidate))
        if not agreement.fault:
            return Int8(candidate, agreement.logit_error, layer_names(model.graph, kept))
    raise QuantizationError(
        f"int8 does not suit this model. Even with {len(kept)} of its {len(names)} layers in "
        f"float32, {agreement.fault}. Nothing was written. Leave out --quantize and --dataset for "
        "float32, or make it int16 with `prunery quantize`."
    )


def _noisiest(graph: Graph, images: list[np.ndarray]) -> list[int]:
    """The convolutions that may stay in float32, by the noise that each adds for its size."""
    seen = calibrate(graph, images)
    felt, worth, sizes = sensitivities(graph, seen.images), {}, {}
    for number, conv in enumerate(graph.nodes):
        if conv.op == "conv":
            # What a layer reads, and what it writes, has one range for all of its channels.
            ends = conv.inputs[0], number
            noise = sum(felt[n].sum() * (float(seen.peak[n].max()) / 127) ** 2 / 12 for n in ends)
            sizes[number] = np.prod(conv.tensors["weight"].shape)
            worth[number] = (noise + felt[number] @ weight_noise(conv, seen)) / sizes[number] ** 0.5
    kept, room = [], _MOST_IN_FLOAT * sum(sizes.values())
    for number in sorted(worth, key=worth.__getitem__, reverse=True):
        if sizes[number] <= room:
            kept.append(number)
            room -= sizes[number]
    return kept
