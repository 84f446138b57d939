"""Chooses layers by evidence, and fine-tunes them."""

from graphtap.analysis.tuning.ranking import rank
from graphtap.analysis.tuning.training import finetune

__all__ = ["finetune", "rank"]
