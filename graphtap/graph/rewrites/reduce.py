"""Pools a tensor to samples × channels inside the graph."""

from __future__ import annotations

import functools

import numpy as np
import onnx_ir as ir

from graphtap.errors import InputError, listing
from graphtap.graph import facts, topology
from graphtap.graph.builder import END, Builder, Tensor
from graphtap.graph.facts import DataType
from graphtap.graph.rewrites.expose import is_native
from graphtap.graph.shapes.axes import Axes, attention_mask

_MOST_AXES = 12
# The types that float32 cannot hold.
_WIDE = (DataType.DOUBLE, DataType.INT64, DataType.UINT64, DataType.INT32, DataType.UINT32)
# A reduction for graphtap's own use: the number of elements.
SIZE = "size"


def reduce_opset(graph: ir.Graph) -> int:
    """Reductions need Where, IsNaN and Compress. Masks need Range and Slice's inputs too."""
    return 9 if attention_mask(graph) is None else 11


class Reducer:
    """Applies one of `plan.REDUCTIONS`, or none, to tensors of the builder's graph."""

    def __init__(self, builder: Builder, how: str | None, channel_axis: int | None) -> None:
        self.b, self.how, self.channel_axis = builder, how, channel_axis
        self._guessed: dict[str, None] = {}
        self._unmasked: dict[str, None] = {}
        self._reduced: dict[ir.Value, ir.Value] = {}
        if how is not None:
            self._axes = Axes(builder.root)

    def notes(self) -> list[str]:
        notes = []
        if self._guessed:
            notes.append(
                f"The number of axes of {listing(self._guessed, 3)} is known only at run time, so "
                "they are reduced as N×T×D if they have three and as N×C×… otherwise. "
                "`channel_axis` overrides that."
            )
        if self._unmasked:
            notes.append(
                f"The attention mask does not fit {listing(self._unmasked, 3)}, so any padding "
                "there is reduced too."
            )
        return notes

    def __call__(
        self, value: ir.Value, like: ir.Value | None = None
    ) -> tuple[ir.Value, str | None]:
        """The reduced tensor, and a name for it if it is new. `like` has the same layout."""
        if self.how == SIZE:
            with self.b.inside(topology.graph_of(value)):
                return self.b[value].shape.reduce("ReduceProd").value, f"{SIZE}:{value.name}"
        like = like or value
        numeric = facts.is_tensor(value) and value.dtype != DataType.STRING
        rank = facts.rank_of(like)
        pools = rank is None or rank > 2
        if self.how is None or not numeric or not (pools or self.how in ("norm", "stats")):
            return value, None
        name = topology.name_of(like)
        with self.b.inside(topology.graph_of(value)), self.b.naming(f"{self.how}/{name}"):
            x = self.b[value]
            if rank is None:
                result = self._any_rank(x, like)
            elif pools:
                result = self._known_rank(x, like, rank)
            else:
                result = self._pool(self._widen(x).unsqueeze([rank]), [rank], None)
        self._reduced[result.value] = value
        return result.value, f"{self.how}:{name}"

    def schedule(self) -> None:
        """Have each tensor reduced as soon as it is made, and so freed. Call it last.

        The runtime works depth first from the nodes that nothing reads, starting with the last.
        """
        graph = self.b.root
        place: dict[ir.Node | None, int] = {node: i for i, node in enumerate(graph)}
        for result in sorted(
            self._reduced, key=lambda r: -place.get(self._reduced[r].producer(), -1)
        ):
            ends = [result.producer(), *result.consumers()]
            if result is not self._reduced[result] and all(node in place for node in ends):
                graph.extend(node for node in ends if node is not None)

    def _widen(self, x: Tensor) -> Tensor:
        """Sums in a narrow type overflow, and most reductions have no kernel for one."""
        if self.how == "first" and (is_native(x.dtype) or x.dtype == DataType.BFLOAT16):
            return x
        return x.cast(DataType.DOUBLE if x.dtype in _WIDE else DataType.FLOAT)

    def _known_rank(self, x: Tensor, like: ir.Value, rank: int) -> Tensor:
        batch = self._axes.batch(like)
        if self.channel_axis is None:
            channel = self._axes.channel_or_usual(like, rank)
        elif -rank <= self.channel_axis < rank:
            channel = self.channel_axis % rank
        else:
            raise InputError(
                f"channel_axis {self.channel_axis} is out of range for {like.name!r}, which has "
                f"{rank} axes."
            )
        tokens = [axis for axis in self._axes.tokens(like) if axis != channel]
        # The mask cannot be laid over samples that are merged with heads.
        masked = [
            a for a in tokens if batch not in (None, channel) and self._axes.is_masked(like, a)
        ]
        missed = [a for a in tokens if a not in masked and (facts.shape_of(like) or ())[a] != 1]
        if missed and (facts.shape_of(like) or ())[0] != 1:
            self._unmasked[topology.name_of(like)] = None
        batch = self._axes.merged_batch(like) if batch is None else batch
        if batch is None or batch == channel:
            batch = int(channel == 0)
        pooled = [axis for axis in range(rank) if axis not in (batch, channel)]
        x = self._widen(x)
        if self.how == "first":
            for axis in masked:
                x = self._first_token(x, rank, batch, axis)
            masked = []
        weights = [self._mask(x, rank, batch, axis).cast(x.dtype) for axis in masked]
        if (
            self.how == "mean"
            and not weights
            and (rank, batch, channel) == (4, 0, 1)
            and x.dtype == DataType.FLOAT
        ):
            # ReduceMean would force the tensor out of the CPU's blocked layout.
            return x.op("GlobalAveragePool").op("Flatten")
        result = self._pool(
            x, pooled, functools.reduce(Tensor.__mul__, weights) if weights else None
        )
        if batch < channel:
            return result
        return result.transpose([1, 0, 2] if self.how == "stats" else [1, 0])

    def _mask(self, x: Tensor, rank: int, batch: int, token: int) -> Tensor:
        """1 at real tokens and 0 at padding, shaped to broadcast against `x`."""
        assert self._axes.mask is not None
        mask = self.b[self._axes.mask].cast(DataType.BOOL).cast(DataType.FLOAT)
        if x.dims is None or mask.dims is None or x.dims[token] != mask.dims[1]:
            # A decoder's mask starts with the tokens of its cache.
            mask = mask.slice([-x.size(token)], END, 1)
        mask = mask.transpose([0, 1] if batch < token else [1, 0])
        return mask.unsqueeze([axis for axis in range(rank) if axis not in (batch, token)])

    def _first_token(self, x: Tensor, rank: int, batch: int, token: int) -> Tensor:
        """`x` with only the first real token of each sample, which may follow padding."""
        first = self._mask(x, rank, batch, token).op("ArgMax", axis=token)
        shape = [1 if axis == token else x.size(axis) for axis in range(rank)]
        return x.op("GatherElements", first.expand(shape), axis=token)

    def _any_rank(self, x: Tensor, like: ir.Value) -> Tensor:
        """View the tensor as samples × before × channels × after, from its run-time shape."""
        b = self.b
        if self.channel_axis is None:
            self._guessed[topology.name_of(like)] = None
        # For each rank, a table says which of the four groups each axis falls in.
        ranks = range(_MOST_AXES)
        axis = self.channel_axis
        channels = [
            1 if r < 3 else (2 if r == 3 else 1) if axis is None else axis % r for r in ranks
        ]
        groups = np.zeros((len(ranks), 4, len(ranks)), np.float64)
        for rank, channel in zip(ranks, channels, strict=True):
            for a in range(rank):
                groups[rank, 0 if a == 0 else 1 if a < channel else 2 if a == channel else 3, a] = 1
        count = x.shape.op("Size")
        padded = b.concat([x.shape, b.ints([1] * len(ranks))], 0).op("Gather", list(ranks))
        chosen = b.const(groups.astype(np.float32)).op("Gather", count)
        sizes = padded.cast(DataType.FLOAT) * chosen + (1.0 - chosen)
        view = sizes.cast(DataType.INT64).reduce("ReduceProd", [1])
        result = self._pool(self._widen(x).reshape(view), [1, 3], None)
        # A scalar or a vector keeps its own shape.
        kept = b.const(np.array([[r > 0, r > 1, self.how == "stats"] for r in ranks]))
        shape = b.concat([view.op("Gather", [0, 2]), b.ints([5])], 0)
        return result.reshape(shape.op("Compress", kept.op("Gather", count), axis=0))

    def _pool(self, x: Tensor, axes: list[int], mask: Tensor | None) -> Tensor:
        b = self.b
        if self.how == "first":
            for axis in reversed(axes):
                x = x.op("Gather", 0, axis=axis)
            return x

        real = None if mask is None else mask.cast(DataType.BOOL)

        def only(y: Tensor, fill: float) -> Tensor:
            return y if real is None else b.where(real, y, fill)

        def mean(y: Tensor, keepdims: bool = False) -> Tensor:
            if mask is None:
                return y.mean(axes, keepdims)
            # The mask's mean is the share of real positions, whatever it was broadcast over.
            share = mask.mean(axes, keepdims).op("Max", y.like(1e-30))
            return only(y, 0).mean(axes, keepdims) / share

        if self.how == "mean":
            return mean(x)
        if self.how == "norm":
            return only(x, 0).reduce("ReduceL2", axes)
        # The runtime's minimum and maximum skip NaN, which would hide it.
        nan = only(x, 0).reduce("ReduceL1", axes).op("IsNaN")

        def extreme(op: str, fill: float) -> Tensor:
            return b.where(nan, np.nan, only(x, fill).reduce(op, axes))

        if self.how == "max":
            return extreme("ReduceMax", -np.inf)
        centre = mean(x, keepdims=True)
        centred = x - centre
        stats = [
            centre.squeeze(axes),
            mean(centred * centred).op("Sqrt"),
            extreme("ReduceMin", np.inf),
            extreme("ReduceMax", -np.inf),
            mean((~x.cast(DataType.BOOL)).cast(x.dtype)),
        ]
        last = 2 if x.rank is None else x.rank - len(axes)
        return b.concat([stat.unsqueeze([last]) for stat in stats], last)
