"""Objectives: what turns a model and a batch into named losses."""

from prunery.objectives.base import Batch, Objective
from prunery.objectives.contrastive import Contrastive, contrastive_loss
from prunery.objectives.supervised import CrossEntropy

__all__ = ["Batch", "Contrastive", "CrossEntropy", "Objective", "contrastive_loss"]
