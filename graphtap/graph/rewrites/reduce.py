"""Applies one of the `reductions` to a tensor inside the graph: finds its axes and its masks."""

from __future__ import annotations

import enum
from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from graphtap.errors import InputError, listing
from graphtap.graph import facts, operators, topology
from graphtap.graph.builder import Builder, Tensor
from graphtap.graph.facts import DataType
from graphtap.graph.padding import Mask
from graphtap.graph.padding.reordering import is_reordered
from graphtap.graph.rewrites.array_reductions import ArrayPooling
from graphtap.graph.rewrites.expose import is_native
from graphtap.graph.rewrites.reductions import REDUCTIONS, MaskTensors, Pooling, Reduction
from graphtap.graph.shapes import dims
from graphtap.graph.shapes.axes import Axes
from graphtap.graph.shapes.dims import Dim

MASK_OPSET = 11
_MOST_AXES = 12
# The types that float32 cannot hold.
_WIDE = (DataType.DOUBLE, DataType.INT64, DataType.UINT64, DataType.INT32, DataType.UINT32)
# A reduction for graphtap's own use: the number of elements.
SIZE = "size"


def reduce_opset(graph: ir.Graph) -> int:
    """The opset that reductions need: for Where and IsNaN, and with a mask for GatherElements."""
    is_recent = graph.opset_imports[""] >= MASK_OPSET
    return MASK_OPSET if is_recent or Axes(graph).padding.masks else 9


class PoolingMode(enum.Enum):
    """How reductions are computed. All give the same results, to rounding."""

    # In operators that every device has.
    PLAIN = enum.auto()
    # The same, but a mean leaves out padding by a matrix product. That needs a branch.
    PRODUCTS = enum.auto()
    # By NumPy after the run, wherever `Reducer.on_arrays` can.
    ARRAYS = enum.auto()


class Reducer:
    """Applies the reduction called `how`, or `SIZE`, or none, to tensors of the builder's graph."""

    def __init__(
        self,
        builder: Builder,
        how: str | None,
        channel_axis: int | None,
        mode: PoolingMode = PoolingMode.PLAIN,
    ) -> None:
        self.b, self.how, self.channel_axis, self._mode = builder, how, channel_axis, mode
        self._guessed: dict[str, None] = {}
        self._unmasked: dict[str, None] = {}
        self._flattened: dict[str, None] = {}
        self._has_pooled = False
        self._reduced: dict[ir.Value, ir.Value] = {}
        self._real: dict[tuple[ir.Graph, Mask, Dim], Tensor] = {}
        self._shared = MaskTensors()
        self._reduction = None if how in (None, SIZE) else REDUCTIONS[str(how)]
        if self._reduction is not None:
            self._axes = Axes(builder.root)
            # The masks are read from the forward graph, before any gradient is added to it.
            self._padding = self._axes.padding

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
                f"No one mask is known to fit {listing(self._unmasked, 3)}, so any padding there "
                "is pooled too."
            )
        if self._flattened:
            notes.append(
                f"Samples and tokens share an axis in {listing(self._flattened, 3)}, so each token "
                "keeps its row there, and so does any padding."
            )
        if self._has_pooled and self._padding.doubtful:
            notes.append(
                f"The graph does not show whether or how {listing(self._padding.doubtful, 3)} "
                "marks padding, so any such padding is pooled too."
            )
        return notes

    def __call__(
        self, value: ir.Value, like: ir.Value | None = None, masks: Mapping[int, Mask] | None = None
    ) -> tuple[ir.Value, str | None]:
        """The reduced tensor, and a name for it if it is new.

        For a gradient, `like` is the forward tensor, whose axes have known roles. `masks` are
        those of its token axes, where the graph no longer shows them.
        """
        if self.how == SIZE:
            with self.b.inside(topology.graph_of(value)):
                return self.b[value].shape.reduce("ReduceProd").value, f"{SIZE}:{value.name}"
        like = like or value
        if (reduction := self._needed(value, like)) is None:
            return value, None
        name, rank = topology.name_of(like), facts.rank_of(like)
        with self.b.inside(topology.graph_of(value)), self.b.naming(f"{self.how}/{name}"):
            x = _widened(self.b[value], reduction)
            if rank is None:
                result = self._any_rank(reduction, x, like)
            elif rank > 2:
                result = self._known_rank(reduction, x, like, rank, masks)
            else:
                result = reduction.compute(
                    Pooling(x.unsqueeze([rank]), rank + 1, [rank], has_positions=True)
                )
        self._reduced[result.value] = value
        return result.value, f"{self.how}:{name}"

    def on_arrays(
        self, value: ir.Value, like: ir.Value, expose: Callable[[ir.Value], str]
    ) -> ArrayPooling | None:
        """The reduction as a function of a run's outputs, or None if it belongs in the graph.

        `expose` makes a tensor an output, and gives its name.
        """
        function = None if self._reduction is None else self._reduction.on_arrays
        rank, dtype = facts.rank_of(like), value.dtype
        is_plain = value.graph is self.b.root and dtype is not None and is_native(dtype)
        if function is None or rank is None or not is_plain or not self._needed(value, like):
            return None
        pooling = ArrayPooling(function, _sum_type(dtype).numpy(), expose(value))
        if rank <= 2:
            return pooling
        batch, channel, masks = self._roles(like, rank, None)
        with self.b.naming(f"{self.how}/{like.name}"):
            real = {a: self._real_tokens(mask, self.b[like], a) for a, mask in masks.items()}
        names = tuple((axis, expose(tokens.value)) for axis, tokens in real.items())
        return replace(pooling, axes=(batch, channel), masks=names)

    def _needed(self, value: ir.Value, like: ir.Value) -> Reduction | None:
        """The reduction, unless the tensor stays as it is. This also gathers the notes on it."""
        numeric = facts.is_tensor(value) and value.dtype != DataType.STRING
        if (reduction := self._reduction) is None or not numeric:
            return None
        rank = facts.rank_of(like)
        pools = rank is None or rank > 2
        name, padding = topology.name_of(like), self._padding
        self._has_pooled |= pools
        if rank is None and padding.masks:
            self._unmasked[name] = None
        has_token_rows = rank == 2 and 0 in padding.token_axes(like)
        if has_token_rows and self._axes.batch(like) is None and not padding.is_shared(like):
            self._flattened[name] = None
        return None if reduction.keeps_single and not pools else reduction

    def schedule(self) -> None:
        """Order the nodes so that each tensor is reduced, and freed, as soon as it is made.

        Call it last. The runtime works depth first from the nodes that nothing reads, starting with
        the last.
        """
        graph = self.b.root
        place: dict[ir.Node | None, int] = {node: i for i, node in enumerate(graph)}
        for result in sorted(
            self._reduced, key=lambda r: -place.get(self._reduced[r].producer(), -1)
        ):
            ends = [result.producer(), *result.consumers()]
            if result is not self._reduced[result] and all(node in place for node in ends):
                graph.extend(node for node in ends if node is not None)

    def _known_rank(
        self,
        reduction: Reduction,
        x: Tensor,
        like: ir.Value,
        rank: int,
        given: Mapping[int, Mask] | None,
    ) -> Tensor:
        batch, channel, masks = self._roles(like, rank, given)
        pooled = [axis for axis in range(rank) if axis not in (batch, channel)]
        laid = {
            axis: self._shared(_laid_over, self._real_tokens(mask, x, axis), rank, batch, axis)
            for axis, mask in masks.items()
        }
        multiplies = self._mode is PoolingMode.PRODUCTS and batch < rank - 2
        pooling = Pooling(
            x, rank, pooled, laid, _has_positions(like, pooled), self._shared, multiplies
        )
        result = reduction.compute(pooling)
        if batch < channel:
            return result
        return result.transpose([1, 0, 2] if reduction.columns else [1, 0])

    def _real_tokens(self, mask: Mask, x: Tensor, axis: int) -> Tensor:
        """Samples × tokens, 1 at the real ones. Tensors with the same tokens share it."""
        key = self.b.graph, mask, dims.unknown() if x.dims is None else x.dims[axis]
        if key not in self._real:
            real = mask.real_in_graph(x, axis)
            if self._mode is PoolingMode.PRODUCTS:
                # A product would not broadcast a mask of one column.
                real = real.expand([1, x.size(axis)])
            self._real[key] = real
        return self._real[key]

    def _roles(
        self, like: ir.Value, rank: int, given: Mapping[int, Mask] | None
    ) -> tuple[int, int, dict[int, Mask]]:
        """The axes of a tensor's samples and channels, and the masks of its token axes."""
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
        padding = self._padding
        # A mask cannot be laid over samples that are merged with heads.
        fitting = (given or padding.masks_of(like)) if batch not in (None, channel) else {}
        if fitting and batch is not None and is_reordered(like, [batch, *fitting]):
            fitting = {}
        tokens = [axis for axis in given or padding.token_axes(like) if axis != channel]
        if any(axis not in fitting for axis in tokens) and not padding.is_shared(like):
            self._unmasked[topology.name_of(like)] = None
        batch = self._axes.merged_batch(like) if batch is None else batch
        if batch is None or batch == channel:
            batch = int(channel == 0)
        return batch, channel, {axis: fitting[axis] for axis in tokens if axis in fitting}

    def _any_rank(self, reduction: Reduction, x: Tensor, like: ir.Value) -> Tensor:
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
        result = reduction.compute(Pooling(_reshaped(x, view), 4, [1, 3]))
        # A scalar or a vector keeps its own shape.
        kept = b.const(np.array([[r > 0, r > 1, reduction.columns > 0] for r in ranks]))
        shape = b.concat([view.op("Gather", [0, 2]), b.ints([reduction.columns])], 0)
        return _reshaped(result, shape.op("Compress", kept.op("Gather", count), axis=0))


def _reshaped(x: Tensor, shape: Tensor) -> Tensor:
    """`x` in a shape that may hold zeros."""
    if x.b.opset >= 14:
        return x.reshape(shape)
    # Here a 0 copies the input's size, so an empty tensor first gets the zeros in their places.
    is_empty = 1 - x.op("Size").cast(DataType.BOOL).cast(DataType.INT64)
    zeros = x.b.full(shape * is_empty, 0, x.dtype)
    (result,) = x.b.branch(
        is_empty.cast(DataType.BOOL), lambda: [zeros], lambda: [x.reshape(shape)]
    )
    return result


def _has_positions(value: ir.Value, axes: list[int]) -> bool:
    """Whether none of these axes can be empty: they are fixed, or a window slid over them."""
    shape = facts.shape_of(value) or ()
    if all(isinstance(size := shape[axis], int) and size > 0 for axis in axes):
        return True
    keeping = operators.UNARY | operators.ARITHMETIC | operators.CHANNEL_NORMS
    while (node := value.producer()) is not None and node.op_type in keeping:
        value = topology.inputs_of(node)[0]
    is_window = node is not None and node.op_type in operators.WINDOWED
    return is_window and axes == list(range(2, len(shape))) and facts.rank_of(value) == len(shape)


def _widened(x: Tensor, reduction: Reduction) -> Tensor:
    """`x` as float32 or float64. Sums in a narrow type overflow, and often have no kernel."""
    if reduction.keeps_type and (is_native(x.dtype) or x.dtype == DataType.BFLOAT16):
        return x
    return x.cast(_sum_type(x.dtype))


def _sum_type(dtype: DataType | None) -> DataType:
    return DataType.DOUBLE if dtype in _WIDE else DataType.FLOAT


def _laid_over(real: Tensor, rank: int, batch: int, token: int) -> Tensor:
    """Samples × tokens, shaped to broadcast against a tensor that has them on these axes."""
    real = real.transpose([0, 1] if batch < token else [1, 0])
    return real.unsqueeze([axis for axis in range(rank) if axis not in (batch, token)])
