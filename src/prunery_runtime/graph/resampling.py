"""Resizing along one axis as a matrix, for the back ends that have no such operation."""

import numpy as np


def resize_matrix(kind: str, old: int, new: int) -> np.ndarray:
    """Row i holds the weights with which output i reads the `old` inputs, as torch does."""
    outputs, inputs = np.arange(new)[:, None], np.arange(old)
    if kind in ("avg", "max"):
        inside = (inputs >= outputs * old // new) & (inputs < -(-(outputs + 1) * old // new))
        return (inside / inside.sum(1, keepdims=True)).astype(np.float32)
    if kind == "bilinear":
        centres = np.clip((outputs + 0.5) * old / new - 0.5, 0, old - 1)
    else:
        centres = outputs * (old - 1) / max(new - 1, 1)
    return np.maximum(0, 1 - np.abs(centres - inputs)).astype(np.float32)
