"""The former name of `candidates`."""

from graphtap.analysis.tuning.candidates import cut_points

__all__ = ["cut_points"]
