"""Writing a model for another runtime, once its answers have been checked there."""

import io
from pathlib import Path
from typing import Any

import numpy as np

from prunery.atomic import write_atomically
from prunery.convert.to_onnx import to_onnx
from prunery.engine.engine import Engine
from prunery.errors import PruneryError
from prunery.graph.model_file import read_model
from prunery.timing.compare import LARGEST_LOGIT_ERROR, logit_error
from prunery.timing.peers import onnx_runtime


def export_model(path: Path, kind: str, out: Path) -> dict[str, Any]:
    if out.suffix == ".prunery" or out.resolve() == path.resolve() or out.is_dir():
        raise PruneryError(f"--out {out} must name a new file, such as model.onnx or model.pt2.")
    model = read_model(path)
    images = np.random.default_rng(0).standard_normal((3, *model.graph.input_shape), np.float32)
    if kind == "onnx":
        proto = to_onnx(model)
        content, logits = proto.SerializeToString(), onnx_runtime(proto)(images)
    else:
        import torch

        from prunery.convert.to_exported import exported_program

        content = exported_program(model.graph)
        module = torch.export.load(io.BytesIO(content)).module()
        logits = module(torch.from_numpy(images)).detach().numpy()
    error = logit_error(logits, Engine(path, 1)(images))
    if not error <= LARGEST_LOGIT_ERROR:
        raise PruneryError(
            f"The exported model's logits are off by {error:.1e}. Nothing was written."
        )
    write_atomically(out, content)
    weights = [node.tensors["weight"] for node in model.graph.nodes if node.op == "conv"]
    zeros = sum(int((w == 0).sum()) for w in weights) / max(1, sum(w.size for w in weights))
    return {"path": str(out), "file_bytes": len(content), "logit_error": error, "zeros": zeros}
