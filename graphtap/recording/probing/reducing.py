"""Pools PyTorch tensors to samples × channels, as `graph/rewrites/reductions.py` does in graphs."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from graphtap.compiler.functions import checked_reduction, specificity
from graphtap.errors import InputError
from graphtap.graph.layers.selection import Index
from graphtap.plan import STATS

# The layers that show which axis has the channels.
_CHANNELS_FIRST = re.compile(r"(Conv|ConvTranspose|Norm|Pool)\dd$|GroupNorm$|SyncBatchNorm$")
_CHANNELS_LAST = re.compile(r"(Linear|LayerNorm|RMSNorm|Embedding)$")


def _stats(x: Any) -> Any:
    std, mean = torch.std_mean(x, -1, correction=0)
    zeros = (x == 0).to(x.dtype).mean(-1)
    found = {"mean": mean, "std": std, "min": x.amin(-1), "max": x.amax(-1), "zeros": zeros}
    return torch.stack([found[name] for name in STATS], -1)


# Each takes samples × channels × positions.
_POOLS: dict[str, Callable[[Any], Any]] = {
    "mean": lambda x: x.mean(-1),
    "max": lambda x: x.amax(-1),
    "first": lambda x: x[..., 0].clone(),
    "last": lambda x: x[..., -1].clone(),
    "norm": lambda x: torch.linalg.vector_norm(x, dim=-1),
    "stats": _stats,
}


class TensorReduction(NamedTuple):
    """A reduction by name or a function, with the axis of the channels."""

    how: Any
    channel_axis: int

    def __call__(self, tensor: Any) -> Any:
        with torch.no_grad():
            x = tensor.detach()
            if callable(self.how):
                reduced = self.how(x)
                if not isinstance(reduced, torch.Tensor):
                    raise InputError(f"the function given as `reduce` gave {reduced!r:.60}.")
                # It may be a view, which would hold the whole tensor.
                return reduced.clone()
            x = x.movedim(self.channel_axis, 1).flatten(2) if x.ndim > 2 else x[..., None]
            if not x.shape[-1]:
                x = x.new_zeros(*x.shape[:-1], 1)
            wide = self.how not in ("first", "last") and x.element_size() < 4
            return _POOLS[self.how](x.float() if wide else x)


class LayerReductions:
    """Chooses the reduction of each tensor, and follows the channel axis from layer to layer."""

    def __init__(self, reduce: Any, layers: Index, channel_axis: int | None) -> None:
        if channel_axis is not None and not (isinstance(channel_axis, int) and channel_axis):
            raise InputError(f"channel_axis is an axis other than 0, not {channel_axis!r:.60}.")
        self._given_axis, self._how = channel_axis, dict[str, Any]()
        patterns = reduce if isinstance(reduce, Mapping) else {"*": reduce}
        for pattern, how in sorted(patterns.items(), key=specificity):
            how = how if callable(how) else checked_reduction(how)
            self._how |= dict.fromkeys(layers.find(pattern), how)
        # The axis that the latest telling layer showed, for each rank.
        self._axes: dict[int, int] = {}

    def of(self, layer: str, module: Any, tensor: Any) -> TensorReduction | None:
        how = self._how.get(layer)
        if how is None or not tensor.is_floating_point() or tensor.is_nested:
            return None
        kind, rank = type(module).__name__, tensor.ndim
        if _CHANNELS_FIRST.search(kind):
            self._axes[rank] = 1
        elif _CHANNELS_LAST.search(kind):
            self._axes[rank] = -1
        axis = self._given_axis or self._axes.get(rank, -1 if rank == 3 else 1)
        if rank > 2 and not -rank < axis < rank:
            raise InputError(f"channel_axis is {axis}, and a tensor of {layer!r} has {rank} axes.")
        return TensorReduction(how, axis)
