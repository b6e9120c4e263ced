"""Other runtimes on one thread: each one's forms of a dense net, and how each is best called."""

import logging
import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import onnx

from prunery.compress.quantization.int8 import needs_reduced_range
from prunery.export.to_onnx import layer_nodes, to_onnx
from prunery_runtime.graph.model_file import ModelFile

# OpenVINO and NNCF report usage, unless their telemetry package cannot be imported.
sys.modules["openvino_telemetry"] = None
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

# The first layers lose most in 8 bits, so int8 is tried with these shares of them left in float.
# The classifier always is: it costs next to nothing, and logits of 8 bits would clip and tie.
FLOAT_SHARES = (0, 0.1, 0.3)
Call = Callable[[], np.ndarray]
# Takes one NCHW image and does what a user would do ahead: its layout, its type, its buffer.
Bind = Callable[[np.ndarray], Call]


@dataclass(frozen=True)
class Variant:
    """`write` makes `file`, which variants may share. Those of one `ladder` get slower and more
    exact in order, so the first that is accurate ends it."""

    name: str
    file: str
    write: Callable[[Path], object]
    load: Callable[[Path], Bind]
    ladder: str | None = None


def channels_last(images: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(images.transpose(0, 2, 3, 1))


def int8_ladder(model: ModelFile) -> Iterator[tuple[str, range]]:
    """Words for each rung, and the numbers of its nodes in int8."""
    layers = [number for number, node in enumerate(model.graph.nodes) if node.op == "conv"]
    for share in FLOAT_SHARES:
        count = round(share * len(layers))
        yield f"int8 after {count} layers" if count else "int8", range(layers[count], layers[-1])


def one_image_onnx(model: ModelFile) -> onnx.ModelProto:
    proto = to_onnx(model)
    for end in (*proto.graph.input, *proto.graph.output):
        end.type.tensor_type.shape.dim[0].dim_value = 1
    return proto


def convolutional_onnx(model: ModelFile, *, last: bool = False) -> onnx.ModelProto:
    """Squeeze-excite is written as convolutions, into which the runtimes fuse its activations.
    With `last`, the image has its channels last, as their kernels for narrow types want."""
    proto = one_image_onnx(model)
    graph, nodes = proto.graph, list(proto.graph.node)
    stored = {tensor.name: tensor for tensor in graph.initializer}
    for before, gemm, after in zip(nodes, nodes[1:], nodes[2:], strict=False):
        if (before.op_type, gemm.op_type, after.op_type) == ("Flatten", "Gemm", "Reshape"):
            stored[gemm.input[1]].dims.extend([1, 1])
            inputs = [before.input[0], *gemm.input[1:]]
            gemm.CopyFrom(onnx.helper.make_node("Conv", inputs, after.output, gemm.name))
            graph.initializer.remove(stored[after.input[1]])
            graph.node.remove(before)
            graph.node.remove(after)
    if last:
        for node in graph.node:
            node.input[:] = ["planes" if name == "images" else name for name in node.input]
        graph.node.insert(
            0,
            onnx.helper.make_node("Transpose", ["images"], ["planes"], "planes", perm=[0, 3, 1, 2]),
        )
        channels, height, width = model.graph.input_shape
        sides = graph.input[0].type.tensor_type.shape.dim[1:]
        for side, size in zip(sides, (height, width, channels), strict=True):
            side.dim_value = size
    return proto


def names_outside(model: ModelFile, proto: onnx.ModelProto, span: range) -> list[str]:
    """The ONNX nodes outside a span of the graph that runs from one convolution to another."""
    names, layers = [node.name for node in proto.graph.node], layer_nodes(model.graph, proto)
    start, stop = names.index(layers[span.start]), names.index(layers[span.stop])
    return [name for name in names[:start] + names[stop:] if name not in ("", "planes")]


def laid_out(image: np.ndarray, shape: Any) -> np.ndarray:
    return image if tuple(shape) == image.shape else channels_last(image)


def onnx_runtime(model: ModelFile, calibration: np.ndarray) -> Iterator[Variant]:
    import onnxruntime as ort

    def load(path: Path) -> Bind:
        options = ort.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 3
        session = ort.InferenceSession(path, options, ["CPUExecutionProvider"])
        binding, logits = session.io_binding(), np.zeros(session.get_outputs()[0].shape, np.float32)
        binding.bind_ortvalue_output("logits", ort.OrtValue.ortvalue_from_numpy(logits))

        def bind(image: np.ndarray) -> Call:
            binding.bind_cpu_input("images", laid_out(image, session.get_inputs()[0].shape))
            return lambda: session.run_with_iobinding(binding) or logits

        return bind

    def write_int8(span: range, path: Path) -> None:
        from onnxruntime import quantization

        proto = convolutional_onnx(model, last=True)
        feeds = ({"images": channels_last(image[None])} for image in calibration)
        quantization.quantize_static(
            proto,
            path,
            SimpleNamespace(get_next=lambda: next(feeds, None)),
            per_channel=True,
            reduce_range=needs_reduced_range(),
            activation_type=quantization.QuantType.QUInt8,
            nodes_to_exclude=names_outside(model, proto, span),
            # The mean of the images' extremes clips outliers, which their maximum would keep.
            extra_options={"CalibMovingAverage": True},
        )

    yield Variant(
        "float32", "float32.onnx", lambda p: onnx.save(convolutional_onnx(model), p), load
    )
    yield Variant("float32, Gemm", "gemm.onnx", lambda p: onnx.save(one_image_onnx(model), p), load)
    for words, span in int8_ladder(model):
        yield Variant(words, f"int8-{span.start}.onnx", partial(write_int8, span), load, "int8")


def openvino(model: ModelFile, calibration: np.ndarray) -> Iterator[Variant]:
    import openvino as ov

    core = ov.Core()

    def load(precision: str, path: Path) -> Bind:
        settings = {"INFERENCE_PRECISION_HINT": precision, "INFERENCE_NUM_THREADS": 1}
        settings |= {"PERFORMANCE_HINT": "LATENCY", "ENABLE_CPU_PINNING": False}
        request = core.compile_model(core.read_model(path), "CPU", settings).create_infer_request()
        pixels, logits = request.get_input_tensor().data, request.get_output_tensor().data
        # The Python wrapper of `infer` spends microseconds on inputs that are in place already.
        infer = partial(ov._pyopenvino.InferRequest.infer, request, {}, True, False)

        def bind(image: np.ndarray) -> Call:
            pixels[:] = laid_out(image, pixels.shape)
            return lambda: (infer(), logits)[1]

        return bind

    def write_float(last: bool, path: Path) -> None:
        onnx.save(convolutional_onnx(model, last=last), path)

    def write_int8(span: range, path: Path) -> None:
        import nncf

        nncf.set_log_level(logging.ERROR)

        proto = convolutional_onnx(model, last=True)
        quantized = nncf.quantize(
            core.read_model(proto.SerializeToString()),
            nncf.Dataset(list(channels_last(calibration)[:, None])),
            preset=nncf.QuantizationPreset.MIXED,
            subset_size=len(calibration),
            ignored_scope=nncf.IgnoredScope(
                patterns=[f"{name}(/.*)?$" for name in names_outside(model, proto, span)],
                validate=False,
            ),
        )
        ov.save_model(quantized, path, compress_to_fp16=False)

    offered = core.get_property("CPU", "OPTIMIZATION_CAPABILITIES")
    types = {"FP32": ("float32", "f32"), "BF16": ("bf16", "bf16"), "FP16": ("fp16", "f16")}
    for number, precision in (types[each] for each in types if each in offered):
        loader = partial(load, precision)
        yield Variant(number, "float32.onnx", partial(write_float, False), loader)
        yield Variant(f"{number}, channels last", "last.onnx", partial(write_float, True), loader)
        for words, span in int8_ladder(model):
            write = partial(write_int8, span)
            yield Variant(
                f"{words}, else {number}", f"nncf-{span.start}.xml", write, loader, number
            )


def litert(model: ModelFile, calibration: np.ndarray) -> Iterator[Variant]:
    """Its interpreter hands the graph to XNNPACK by default."""
    from ai_edge_litert.interpreter import Interpreter
    from to_litert import SIGNATURE, to_litert

    quiet = {"enable_progress_bar": False, "enable_progress_report": False}

    def load(path: Path) -> Bind:
        interpreter = Interpreter(str(path), num_threads=1)
        interpreter.allocate_tensors()
        (given,), (taken,) = interpreter.get_input_details(), interpreter.get_output_details()
        step, zero = given["quantization"]

        def call() -> np.ndarray:
            interpreter.invoke()
            return interpreter.get_tensor(taken["index"])

        def bind(image: np.ndarray) -> Call:
            if step:
                image = np.rint(image / step + zero).clip(-128, 127).astype(np.int8)
            interpreter.set_tensor(given["index"], channels_last(image))
            return call

        return bind

    def write_dynamic(operations: tuple[str, ...], path: Path) -> None:
        from ai_edge_quantizer import Quantizer

        quantizer = Quantizer(bytearray(to_litert(model.graph)))
        for operation in operations:
            quantizer.add_dynamic_config(".*", operation, 8)
        path.write_bytes(quantizer.quantize(**quiet).quantized_model)

    def write_static(span: range, path: Path) -> None:
        from ai_edge_quantizer import Quantizer

        quantizer = Quantizer(bytearray(to_litert(model.graph)))
        numbers = "|".join(map(str, span))
        quantizer.add_static_config(f"n({numbers})/", "*", 8, 8)
        feeds = [{"images": channels_last(image[None])} for image in calibration]
        ranges = quantizer.calibrate({SIGNATURE: feeds}, num_threads=1)
        path.write_bytes(quantizer.quantize(ranges, **quiet).quantized_model)

    yield Variant(
        "float32", "float32.tflite", lambda p: p.write_bytes(to_litert(model.graph)), load
    )
    # XNNPACK has no dynamic depthwise kernel.
    for words, operations in (
        ("dynamic int8", ("FULLY_CONNECTED", "CONV_2D")),
        ("dynamic int8 in linear layers", ("FULLY_CONNECTED",)),
    ):
        file = f"dynamic-{len(operations)}.tflite"
        yield Variant(words, file, partial(write_dynamic, operations), load)
    for words, span in int8_ladder(model):
        yield Variant(words, f"int8-{span.start}.tflite", partial(write_static, span), load, "int8")


def ncnn(model: ModelFile, calibration: np.ndarray) -> Iterator[Variant]:
    import ncnn as library
    from to_ncnn import to_ncnn

    graph = model.graph

    def network(path: Path, number: str) -> Any:
        net = library.Net()
        net.opt.num_threads = 1
        net.opt.use_fp16_storage = net.opt.use_fp16_packed = number == "fp16"
        net.opt.use_fp16_arithmetic = number == "fp16"
        net.opt.use_bf16_storage = number == "bf16"
        if net.load_param(str(path)) or net.load_model(str(path.with_suffix(".bin"))):
            raise RuntimeError(f"ncnn cannot load {path}")
        return net

    def load(number: str, path: Path) -> Bind:
        net, output = network(path, number), f"n{len(graph.nodes) - 1}"

        def call(pixels: Any) -> np.ndarray:
            extractor = net.create_extractor()
            extractor.input("n0", pixels)
            return np.array(extractor.extract(output)[1])

        return lambda image: partial(call, library.Mat(image[0]).clone())

    def write(limits: dict[int, float], path: Path) -> None:
        text, weights = to_ncnn(graph, limits)
        path.with_suffix(".bin").write_bytes(weights)
        path.write_text(text)

    def write_int8(span: range, path: Path) -> None:
        write({}, floats := path.with_name("float32.param"))
        net = network(floats, "float32")
        seen: dict[int, list[float]] = {
            n: [] for n, node in enumerate(graph.nodes) if node.op == "conv" and n in span
        }
        for image in calibration:
            extractor = net.create_extractor()
            extractor.set_light_mode(False)
            extractor.input("n0", library.Mat(image).clone())
            for number, peaks in seen.items():
                blob = extractor.extract(f"n{graph.nodes[number].inputs[0]}")[1]
                peaks.append(np.abs(np.array(blob)).max())
        write({number: float(np.mean(peaks)) for number, peaks in seen.items()}, path)

    for number in ("float32", "fp16", "bf16"):
        yield Variant(number, "float32.param", partial(write, {}), partial(load, number))
    for words, span in int8_ladder(model):
        file = f"int8-{span.start}.param"
        yield Variant(words, file, partial(write_int8, span), partial(load, "fp16"), "int8")


RUNTIMES = {"ONNX Runtime": onnx_runtime, "OpenVINO": openvino, "LiteRT": litert, "ncnn": ncnn}
