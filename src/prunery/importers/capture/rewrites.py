"""Torch's operations that the graph lacks, written with those that it has.

A rewrite runs under the tracer. It also gets its turn where the operation's own rule gives up.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from prunery.importers.capture.attention_rules import OtherProduct
from prunery.importers.capture.recorder import Arguments
from prunery.importers.capture.shadow import Untraceable

_TINY, _HUGE = 1e-37, 1e30


def _pow(c: Arguments) -> Tensor:
    base, exponent = c.x, c.exponent
    if not isinstance(base, Tensor):
        return (exponent * math.log(base)).exp()
    if isinstance(exponent, Tensor) and not c.follows(exponent) and exponent.unique().numel() == 1:
        exponent = float(exponent.flatten()[0])
    if isinstance(exponent, Tensor) or exponent % 1:
        return (base.abs().clamp(min=_TINY).log() * exponent).exp()
    power = math.prod([base] * (abs(int(exponent)) - 1), start=base) if exponent else base * 0 + 1
    return power.reciprocal() if exponent < 0 else power


def _norm(c: Arguments) -> Tensor:
    order = getattr(c, "ord", getattr(c, "p", None))
    order = 2 if order is None else order
    if order <= 0:
        raise Untraceable("only norms of a positive order are supported")
    if order == math.inf:
        return c.x.abs().amax(c.dim or ())
    return (c.x if order == 2 else c.x.abs()).pow(order).sum(getattr(c, "dim", None)).pow(1 / order)


def _var(c: Arguments) -> Tensor:
    dims = getattr(c, "dim", None)
    correction = getattr(c, "correction", getattr(c, "unbiased", None))
    count = c.x.numel() // c.result.numel() - (1 if correction is None else correction)
    return (c.x - c.x.mean(dims, keepdim=True)).square().sum(dims) / count


def _standardised(c: Arguments, centre: bool) -> Tensor:
    dims = list(range(-len(c.normalized_shape), 0))
    x = c.x - c.x.mean(dims, keepdim=True) if centre else c.x
    eps = torch.finfo(x.dtype).eps if c.eps is None else c.eps
    x = x * (x.square().mean(dims, keepdim=True) + eps).rsqrt()
    x = x if c.weight is None else x * c.weight
    return x if getattr(c, "bias", None) is None else x + c.bias


def _logsumexp(x: Tensor, dims: Any) -> Tensor:
    top = x.amax(dims, keepdim=True)
    return (x - top).exp().sum(dims, keepdim=True).log() + top


def _softplus(x: Tensor) -> Tensor:
    return x.relu() + ((-x.abs()).exp() + 1).log()


def _erf(c: Arguments) -> Tensor:
    """GELU is x (1 + erf(x / sqrt 2)) / 2. Near zero, where that cannot be divided, a series."""
    far = c.x.abs().clamp(0.1, 10) * math.sqrt(2)
    size = 2 * functional.gelu(far) / far - 1
    near = c.x.clamp(-0.1, 0.1)
    series = near * (1 - near**2 / 3 + near**4 / 10) * (2 / math.sqrt(math.pi))
    return series + c.x.sign() * (size - math.erf(0.1))


def _above_zero(x: Tensor) -> Tensor:
    """1 or 0. The first clip keeps the large factor from being folded into a layer's weights."""
    return (x.clamp(0, 1) * _HUGE).clamp(max=1)


def _where(condition: Tensor, chosen: Any, other: Any) -> Tensor:
    """The side that is not chosen may have overflowed, and zero times infinity is not zero."""
    share = condition.float()
    chosen, other = (torch.as_tensor(each).clamp(-_HUGE, _HUGE) for each in (chosen, other))
    return share * chosen + (1 - share) * other


def _index_put(c: Arguments) -> Tensor:
    if [getattr(each, "shape", None) for each in c.indices] != [c.x.shape] or c.values.ndim:
        raise Untraceable("only one number can be assigned through a mask of the same shape")
    return _where(c.indices[0], c.x + c.values if c.accumulate else c.values, c.x)


def _minimum(c: Arguments) -> Tensor:
    if hasattr(c, "other"):
        return -torch.maximum(-c.x, -c.other)
    return -(-c.x).amax(getattr(c, "dim", ()))


def _clamp(c: Arguments) -> Tensor:
    low, high = getattr(c, "min", None), getattr(c, "max", None)
    x = c.x if low is None else c.x.maximum(low)
    return x if high is None else x.minimum(high)


def _across_channels(c: Arguments) -> Tensor:
    """Local response normalisation averages neighbouring channels this way."""
    size, *window = c.kernel_size
    if window != [1, 1] or set(c.stride) != {1} or any(c.padding):
        raise Untraceable("3-D pooling is not supported")
    parts = [c.x.narrow(2, start, c.result.shape[2]) for start in range(size)]
    return sum(parts[1:], parts[0]) / size


def _einsum(c: Arguments) -> Tensor:
    """A product with one stored tensor is a linear layer; any other, a product and a sum."""
    given, arrow, wanted = c.x.replace(" ", "").partition("->")
    if len(c.tensors) != 2 or not arrow or "." in given:
        raise Untraceable("only a product of two tensors, with every axis named, is supported")
    (own, x), (its, other) = sorted(
        zip(given.split(","), c.tensors, strict=True), key=lambda pair: not c.follows(pair[1])
    )
    summed = [axis for axis in own if axis not in wanted]

    def arranged(tensor: Tensor, axes: Any, order: Any) -> Tensor:
        tensor = tensor.permute([axes.index(axis) for axis in order if axis in axes])
        return tensor[tuple(slice(None) if axis in axes else None for axis in order)]

    if summed and not c.follows(other) and set(own) & set(its) == set(summed):
        kept, new = ([axis for axis in axes if axis not in summed] for axes in (own, its))
        x = arranged(x, own, kept + summed).flatten(len(kept))
        weight = arranged(other, its, new + summed)
        product = functional.linear(x, weight.reshape(-1, x.shape[-1]))
        return arranged(product.view(*x.shape[:-1], *weight.shape[: len(new)]), kept + new, wanted)
    rows, columns = ([axis for axis in a if axis not in b] for a, b in ((own, its), (its, own)))
    if len(summed) == len(rows) == len(columns) == 1 and {*rows, *columns} <= set(wanted):
        shared = [axis for axis in wanted if axis not in rows + columns]
        with suppress(Untraceable):  # It may be one of attention's two products.
            left = arranged(x, own, shared + rows + summed)
            product = left @ arranged(other, its, shared + summed + columns)
            return arranged(product, shared + rows + columns, wanted)
    order = [*wanted, *dict.fromkeys(axis for axis in own + its if axis not in wanted)]
    product = arranged(x, own, order) * arranged(other, its, order)
    return product.sum(list(range(len(wanted), len(order)))) if order[len(wanted) :] else product


def _matmul(c: Arguments) -> Tensor:
    if c.other.ndim == 1 and not c.follows(c.other):
        return c.x @ c.other[:, None]
    # With a single row or column it is a weighted sum, as in a global context block.
    if min(c.x.ndim, c.other.ndim) > 2 and c.other.shape[-1] == 1:
        return (c.x * c.other.mT).sum(-1)
    if min(c.x.ndim, c.other.ndim) > 2 and c.x.shape[-2] == 1:
        return (c.x.mT * c.other).sum(-2)
    if c.follows(c.x) and c.follows(c.other):
        raise OtherProduct
    if c.follows(c.x) or c.x.ndim != 2:
        raise Untraceable("it is not a product of the channels with a stored matrix")
    return (c.other.mT @ c.x.T).mT


def _one_query(c: Arguments) -> Tensor:
    """Attention pooling."""
    if c.x.shape[-2] != 1 or c.attn_mask is not None or c.is_causal:
        raise OtherProduct
    scale = c.x.shape[-1] ** -0.5 if c.scale is None else c.scale
    return ((c.x * c.key).sum(-1, keepdim=True) * scale).softmax(-2).mul(c.value).sum(-2)


def _distances(c: Arguments) -> Tensor:
    """As to the prototypes of a nearest-mean classifier."""
    return torch.linalg.vector_norm(c.x.unsqueeze(-2) - c.x2.unsqueeze(-3), c.p, -1)


def _pooled_line(reduce: Callable[..., Tensor], c: Arguments) -> Tensor:
    if c.result.shape[-1] != 1:
        raise Untraceable("1-D pooling is supported over the whole length only")
    return reduce(c.x, -1)


REWRITES: dict[str, Callable[[Arguments], Tensor | tuple[Tensor, Tensor]]] = {
    "pow": _pow,
    **dict.fromkeys(("norm", "linalg_vector_norm"), _norm),
    "var": _var,
    "std": lambda c: _var(c).sqrt(),
    "var_mean": lambda c: (_var(c), c.x.mean(getattr(c, "dim", None))),
    "std_mean": lambda c: (_var(c).sqrt(), c.x.mean(getattr(c, "dim", None))),
    **dict.fromkeys(("clamp", "clamp_min", "clamp_max"), _clamp),
    "avg_pool3d": _across_channels,
    "layer_norm": partial(_standardised, centre=True),
    "rms_norm": partial(_standardised, centre=False),
    "logsumexp": lambda c: _logsumexp(c.x, c.dim),
    "softmax": lambda c: (c.x - _logsumexp(c.x, c.dim)).exp(),
    "log_softmax": lambda c: c.x - _logsumexp(c.x, c.dim),
    "softplus": lambda c: _softplus(c.x * c.beta) / c.beta,
    "log_sigmoid": lambda c: -_softplus(-c.x),
    "erf": _erf,
    "log1p": lambda c: (c.x + 1).log(),
    "expm1": lambda c: c.x.exp() - 1,
    "celu": lambda c: functional.elu(c.x / c.alpha) * c.alpha,
    "rrelu": lambda c: functional.leaky_relu(c.x, (c.lower + c.upper) / 2),
    "glu": lambda c: c.x.chunk(2, c.dim)[0] * c.x.chunk(2, c.dim)[1].sigmoid(),
    "threshold": lambda c: _where(c.x > c.threshold, c.x, c.value),
    "sign": lambda c: _above_zero(c.x) - _above_zero(-c.x),
    "gt": lambda c: _above_zero(c.x - c.other),
    "lt": lambda c: _above_zero(c.other - c.x),
    "ge": lambda c: 1 - _above_zero(c.other - c.x),
    "le": lambda c: 1 - _above_zero(c.x - c.other),
    **dict.fromkeys(("logical_not", "bitwise_not"), lambda c: 1 - c.x.float()),
    **dict.fromkeys(("logical_and", "bitwise_and"), lambda c: c.x.float() * c.other.float()),
    **dict.fromkeys(("logical_or", "bitwise_or"), lambda c: c.x.float().maximum(c.other.float())),
    "where": lambda c: _where(c.x, c.self, c.other),
    "masked_fill": lambda c: _where(c.mask, c.value, c.x),
    "index_put": _index_put,
    **dict.fromkeys(("min", "minimum", "amin"), _minimum),
    "addcmul": lambda c: c.x + c.tensor1 * c.tensor2 * c.value,
    "addcdiv": lambda c: c.x + c.tensor1 / c.tensor2 * c.value,
    "lerp": lambda c: c.x + (c.end - c.x) * c.weight,
    "cdist": _distances,
    "einsum": _einsum,
    "matmul": _matmul,
    "scaled_dot_product_attention": _one_query,
    **dict.fromkeys(("mm", "bmm"), lambda c: c.x @ c.mat2),
    "addmm": lambda c: c.x * c.beta + (c.mat1 @ c.mat2) * c.alpha,
    "adaptive_avg_pool1d": partial(_pooled_line, torch.mean),
    "adaptive_max_pool1d": partial(_pooled_line, torch.amax),
}
