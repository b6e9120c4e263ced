"""Static int8 for ONNX Runtime, set up as its own documentation advises. Imports no torch."""

import logging
import os
import tempfile
from collections.abc import Iterable
from pathlib import Path
from types import SimpleNamespace

import llvmlite.binding as llvm
import numpy as np
import onnx

from prunery_runtime.engine.forks import no_fork
from prunery_runtime.errors import PruneryError

# Only each batch's extremes are kept, so this bounds the memory.
_IMAGES_AT_ONCE = 8


class QuantizerError(PruneryError):
    """ONNX Runtime cannot quantise a model, or cannot load what it made."""


def needs_reduced_range() -> bool:
    """On x86 without VNNI, pairs of products saturate at 16 bits unless weights have 7."""
    with no_fork():
        features = llvm.get_host_cpu_features()
    return bool(features.get("avx2")) and not (
        features.get("avx512vnni") or features.get("avxvnni")
    )


def _has_attention(model: onnx.ModelProto) -> bool:
    """A transformer is both slower and less exact with its sums, norms and softmax in 8 bits."""
    shares = {node.output[0] for node in model.graph.node if node.op_type == "Softmax"}
    return any(node.op_type == "MatMul" and node.input[0] in shares for node in model.graph.node)


def static_int8(
    model: onnx.ModelProto, batches: Iterable[np.ndarray], float32_nodes: list[str] | None = None
) -> onnx.ModelProto:
    """Unchecked QDQ, with weights by channel and unsigned activations. `batches` are normalised
    images. With `float32_nodes`, all that is not a layer stays in float32 too."""
    only = ["Conv", "Gemm"] if _has_attention(model) else None
    if float32_nodes is not None and not only:
        # These two only narrow the range of the layer before them.
        only = ["Conv", "Gemm", "Relu", "Clip"]
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    from onnxruntime import InferenceSession, SessionOptions, quantization

    feeds = (
        {"images": batch[at : at + _IMAGES_AT_ONCE]}
        for batch in batches
        for at in range(0, len(batch), _IMAGES_AT_ONCE)
    )
    with tempfile.TemporaryDirectory() as folder:
        given, prepared, done = (Path(folder, f"{n}.onnx") for n in ("given", "prepared", "done"))
        onnx.save(model, given)
        # It warns on the root logger, which without a handler would set up logging for good.
        logging.root.addHandler(quiet := logging.NullHandler())
        try:
            # Symbolic shapes are for transformers of free size; here only the batch is free.
            quantization.quant_pre_process(given, prepared, skip_symbolic_shape=True)
            quantization.quantize_static(
                prepared,
                done,
                SimpleNamespace(get_next=lambda: next(feeds, None)),
                quantization.QuantFormat.QDQ,
                op_types_to_quantize=only,
                nodes_to_exclude=float32_nodes,
                per_channel=True,
                reduce_range=needs_reduced_range(),
                activation_type=quantization.QuantType.QUInt8,
                # Logits of 8 bits would tie.
                extra_options={"OpTypesToExcludeOutputQuantization": ["Gemm"]},
            )
            options = SessionOptions()
            options.intra_op_num_threads, options.log_severity_level = 1, 3
            InferenceSession(done, options, ["CPUExecutionProvider"])
        except (PruneryError, OSError):
            raise
        except Exception as error:  # Its quantiser has no exception type of its own.
            raise QuantizerError(f"ONNX Runtime cannot quantise this model: {error!r}") from None
        finally:
            logging.root.removeHandler(quiet)
        quantized = onnx.load(done)
    quantized.producer_name, quantized.producer_version = model.producer_name, ""
    # Its own notes are not JSON, as readers take all of ours to be.
    onnx.helper.set_model_props(quantized, {each.key: each.value for each in model.metadata_props})
    return quantized
