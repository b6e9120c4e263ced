"""Pruners: what acts on the weights between optimiser steps."""

from prunery.pruning.base import Pruner
from prunery.pruning.filter_masks import FilterMaskPruner, GradualFilterPruner, SoftFilterPruner
from prunery.pruning.schedule import CubicSchedule, GeometricSchedule, Schedule
from prunery.pruning.straight_through import StraightThroughPruner
from prunery.pruning.weight_masks import FixedMaskPruner, GradualPruner

__all__ = [
    "CubicSchedule",
    "FilterMaskPruner",
    "FixedMaskPruner",
    "GeometricSchedule",
    "GradualFilterPruner",
    "GradualPruner",
    "Pruner",
    "Schedule",
    "SoftFilterPruner",
    "StraightThroughPruner",
]
