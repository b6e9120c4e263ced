"""Rules for self-attention, fused or written out, and for joining stored tokens to an image's.

Written out, attention is a product, a factor, a softmax and a second product. The graph has no
value for what lies between, so those tensors carry codes below zero, which name their `Scores`.
"""

import math
from dataclasses import replace

import torch
from torch import Tensor

from prunery.importers.capture.recorder import Arguments, Recorder, Rule, Scores
from prunery.importers.capture.shadow import FOREIGN, IMAGES, Untraceable
from prunery_runtime.graph.graph import Node


class OtherProduct(Untraceable):
    cure = (
        "Take a model without it: a CNN with ordinary pooling, or ViT, DeiT or DINOv2. Plain "
        "self-attention is softmax(q @ k.mT * scale) @ v over all tokens, with no mask, no "
        "position bias and no rotation."
    )

    def __init__(
        self, cause: str = "it multiplies features by features other than as plain self-attention"
    ) -> None:
        super().__init__(cause)


_BIASED = "it gives attention a mask or a position bias, as Swin, BEiT and LeViT do"


def _heads(recorder: Recorder, tensor: Tensor, size: tuple[int, ...] | None = None) -> int:
    """The node for a tensor whose axes are images and heads, then tokens, then features."""
    shadows = recorder.shadows
    if not shadows.follows(tensor) or tensor.ndim < 3 or len(tensor) % IMAGES:
        raise OtherProduct
    codes = shadows.read(tensor).reshape(IMAGES, -1, *tensor.shape[-2:])
    layout = shadows.layout(codes)
    if layout.space != (2,):
        raise OtherProduct
    return shadows.node(codes.mT.reshape(IMAGES, -1, *(size or layout.size)))


def _scores(recorder: Recorder, query: Tensor, key: Tensor, scale: float) -> Scores:
    if query.shape != key.shape:
        raise OtherProduct
    first = _heads(recorder, query)
    channels, *size = recorder.graph.nodes[first].shape
    return Scores(first, _heads(recorder, key, tuple(size)), channels // query.shape[-1], scale)


def _attended(recorder: Recorder, scores: Scores, value: Tensor) -> Tensor:
    if value.shape[:-2].numel() != IMAGES * scores.heads:
        raise OtherProduct
    size = recorder.graph.nodes[scores.query].shape[1:]
    inputs = scores.query, scores.key, _heads(recorder, value, size)
    attrs = {"heads": scores.heads, "scale": scores.scale}
    codes = recorder.emit(Node("attention", inputs, attrs))
    return codes.reshape(IMAGES, scores.heads, -1, math.prod(size)).mT


def _fused(recorder: Recorder, call: Arguments) -> Tensor:
    masked = call.attn_mask is not None and not _changes_nothing(recorder, call.attn_mask)
    if masked or call.is_causal:
        raise OtherProduct(_BIASED)
    scale = call.x.shape[-1] ** -0.5 if call.scale is None else call.scale
    return _attended(recorder, _scores(recorder, call.x, call.key, scale), call.value)


def _changes_nothing(recorder: Recorder, mask: Tensor) -> bool:
    """Not so a bias of zeros, such as a new BEiT has: training would move it."""
    return mask.dtype == torch.bool and not recorder.shadows.follows(mask) and bool(mask.all())


def first_product(recorder: Recorder, call: Arguments) -> Tensor:
    if min(call.x.ndim, call.other.ndim) < 3:
        raise OtherProduct
    return recorder.pending(_scores(recorder, call.x, call.other.mT, 1.0), call.result)


def _second_product(scores: Scores, recorder: Recorder, call: Arguments) -> Tensor:
    if not scores.are_shares:
        raise OtherProduct
    return _attended(recorder, scores, call.other)


def _scaled(scores: Scores, recorder: Recorder, call: Arguments, power: int = 1) -> Tensor:
    factor = torch.as_tensor(call.other)
    if scores.are_shares or recorder.shadows.follows(factor) or factor.numel() != 1:
        raise OtherProduct
    return recorder.pending(replace(scores, scale=scores.scale * float(factor) ** power), call.x)


def _shares(scores: Scores, recorder: Recorder, call: Arguments) -> Tensor:
    if scores.are_shares or call.dim % call.x.ndim != call.x.ndim - 1:
        raise OtherProduct
    return recorder.pending(replace(scores, are_shares=True), call.x)


def continued(name: str, recorder: Recorder, call: Arguments) -> Tensor:
    """The rule for any operation that reads scores."""
    scores = recorder.scores_in(call.x)
    if scores and name == "div":
        return _scaled(scores, recorder, call, -1)
    if scores and name == "mean":
        # nn.MultiheadAttention returns this map. What goes on to read it is refused.
        return torch.full(call.result.shape, FOREIGN)
    if scores and not scores.are_shares and name in ("add", "masked_fill"):
        raise OtherProduct(_BIASED)
    rules = {"mul": _scaled, "softmax": _shares, "matmul": _second_product}
    if not scores or name not in rules:
        raise OtherProduct
    return rules[name](scores, recorder, call)


def joined_tokens(recorder: Recorder, parts: list[Tensor], axis: int = 0) -> Tensor | None:
    """Codes for a concatenation, if it adds class or register tokens to those of the image."""
    shadows = recorder.shadows
    computed = [part for part in parts if shadows.follows(part)]
    if len(computed) == len(parts) or any(part.ndim < 3 for part in parts):
        return None
    try:
        layout = shadows.layout(shadows.read(max(computed, key=Tensor.numel)))
    except Untraceable:
        return None
    if layout.space != (axis % len(layout.shape),):
        return None
    stored = torch.cat(
        [torch.zeros(p.shape) if shadows.follows(p) else p.cpu().float() for p in parts], axis
    )
    codes = torch.cat([shadows.read(p) * shadows.follows(p) for p in parts], axis)
    layout = replace(layout, shape=tuple(codes.shape), size=(1, codes.shape[axis]))
    node, (value, second) = shadows.node(layout.to_image(codes)), layout.to_image(stored)
    if not torch.equal(value, second):
        raise Untraceable("it treats the images of a batch differently")
    constant = recorder.graph.constant(recorder.stored(value))
    return layout.from_image(shadows.codes(recorder.graph.binary("add", node, constant)))


ATTENTION_RULES: dict[str, Rule] = {"scaled_dot_product_attention": _fused}
