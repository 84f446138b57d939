"""The name under which `formulas.py` imports `ModelRun`."""

from graphtap.analysis.diff.activations.model_run import ModelRun as Run

__all__ = ["Run"]
