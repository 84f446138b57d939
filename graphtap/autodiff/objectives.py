"""Where the backward pass starts: the gradient of the objective at the tensors that it reads."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from graphtap.autodiff.algebra import conform
from graphtap.autodiff.log_probabilities import from_logits
from graphtap.autodiff.walk import Term
from graphtap.errors import GradientError
from graphtap.graph import facts, topology
from graphtap.graph.builder import END, Builder, Tensor, origin_of
from graphtap.graph.facts import DataType
from graphtap.graph.scores import (
    FinalSoftmax,
    ScoreKind,
    class_axis,
    final_softmax,
    label_axis,
    score_kind,
)
from graphtap.graph.shapes import dims
from graphtap.graph.shapes.axes import Axes
from graphtap.plan import (
    IGNORED_LABEL,
    Cotangents,
    CrossEntropy,
    MeanSquaredError,
    Plan,
    Sum,
    TopClass,
    WeightedSum,
)


@dataclass
class Start:
    """The first terms of the gradient, with the inputs and the loss that the objective added."""

    seeds: list[Term] = field(default_factory=list)
    cotangents: dict[str, str] = field(default_factory=dict)
    labels: str | None = None
    loss: ir.Value | None = None
    notes: list[str] = field(default_factory=list)

    def send(self, y: Tensor, grad: Tensor, sender: str = "") -> None:
        """Add `grad` as a term of the gradient of `y`."""
        self.seeds.append(Term(y.value, conform(grad, y), sender))


def seed(b: Builder, plan: Plan, tensors: Mapping[str, ir.Value]) -> Start:
    """Add the objective, and the inputs that it needs, to the builder's graph."""
    objective, start = plan.objective, Start()
    assert objective is not None
    with b.naming("objective"):
        if isinstance(objective, Cotangents):
            for name in objective.tensors:
                start.send(b[tensors[name]], _cotangent(start, b[tensors[name]]))
        else:
            y = b[tensors[objective.tensor or ""]]
            if y.value.dtype is None:
                raise GradientError(f"the type of {y.value.name!r} is unknown before a run.")
            match objective:
                case Sum():
                    _sum(start, y, objective)
                case TopClass():
                    _top_class(start, y, class_axis(b.root, y.value, objective.class_axis))
                case MeanSquaredError():
                    _squared_error(start, y)
                case CrossEntropy():
                    axis = class_axis(b.root, y.value, objective.class_axis)
                    _cross_entropy(start, y, axis, plan.soft_labels)
    return start


def _input(b: Builder, name: str, dtype: DataType, shape: dims.Shape | None = None) -> Tensor:
    given = b.value(name, ir.TensorType(dtype))
    if shape is not None:
        given.value.shape = ir.Shape([dim if isinstance(dim, int) else None for dim in shape])
    b.root.inputs.append(given.value)
    return given


def _cotangent(start: Start, y: Tensor) -> Tensor:
    """A new input, broadcast to the shape of `y`."""
    name = topology.name_of(y.value)
    given = _input(y.b, f"cotangent:{name}", y.dtype)
    start.cotangents[name] = topology.name_of(given.value)
    # The reshape fails if the cotangent is larger than the tensor.
    return given.expand(y.shape).reshape(y.shape)


def _widened(y: Tensor) -> Tensor:
    return y if y.dtype == DataType.DOUBLE else y.cast(DataType.FLOAT)


def _sum(start: Start, y: Tensor, objective: Sum) -> None:
    """Seed the gradient of the sum of `y[index]`."""
    b, items = y.b, objective.by_axis()
    if y.rank is not None and len(items) > y.rank:
        raise GradientError(f"{y.value.name!r} has {y.rank} axes, but its index has {len(items)}.")
    weight = b.const(1.0)
    picked = {axis: item for axis, item in items.items() if item != slice(None)}
    for axis, item in picked.items():
        size, ones = y.size(axis), b.ints(1)
        if isinstance(item, slice):
            back = (item.step or 1) < 0
            first = (-1 if back else 0) if item.start is None else item.start
            last = (-END if back else END) if item.stop is None else item.stop
            positions = b.arange(size).slice(first, last, 0, item.step or 1)
        else:
            assert item is not ...
            chosen = [item] if isinstance(item, int) else list(item)
            if isinstance(size, int) and not all(-size <= i < size for i in chosen):
                raise GradientError(
                    f"index {item} is out of range for axis {axis} of {y.value.name!r}, which has "
                    f"size {size}."
                )
            positions = b.arange(size).op("Gather", chosen)
        zeros, counts = (
            b.full([size], 0, DataType.FLOAT),
            b.full(positions.shape, 1, DataType.FLOAT),
        )
        along = zeros.op("ScatterElements", positions, counts, reduction="add")
        after = -axis - 1 if axis < 0 else y.shape.op("Size") - (axis + 1)
        weight = weight * along.reshape([size, ones.expand([after])])
    weight = weight.cast(y.dtype).expand(y.shape)
    start.send(y, weight * _cotangent(start, y) if isinstance(objective, WeightedSum) else weight)
    if _sums_a_softmax(y, picked):
        start.notes.append(
            f"Warning: {y.value.name!r} is a softmax, which always sums to 1, so the gradient "
            f"of its sum is zero. Pick a class, as in '{y.value.name}[:, 0]', or use a loss."
        )


def _sums_a_softmax(y: Tensor, narrowed: Collection[int]) -> bool:
    softmax = final_softmax(y.value)
    if softmax is None or softmax.op != "Softmax":
        return False
    if not narrowed or softmax.axis is None or not y.rank:
        return not narrowed
    return all((axis - softmax.axis) % y.rank for axis in narrowed)


def _one_hot(classes: Tensor, y: Tensor, axis: int) -> Tensor:
    """A boolean tensor like `y` that is true at `classes`, which has size 1 on `axis`."""
    after = -axis - 1 if axis < 0 else y.shape.op("Size") - (axis + 1)
    shape = [y.size(axis), y.b.ints(1).expand([after])]
    return y.b.arange(y.size(axis)).reshape(shape).equal(classes)


def _top_class(start: Start, y: Tensor, axis: int) -> None:
    top = _widened(y).op("ArgMax", axis=axis, keepdims=1)
    start.send(y, _one_hot(top, y, axis).cast(y.dtype))


def _per_sample(terms: Tensor, y: Tensor) -> tuple[ir.Value, Tensor]:
    """Each sample's sum of `terms`, which has the axes of `y`, and the number of its terms."""
    batch = label_axis(Axes(y.b.root), y.value)
    if batch and y.rank is not None:
        terms = terms.transpose([batch, *(axis for axis in range(y.rank) if axis != batch)])
    rows = terms.op("Flatten", axis=0 if y.rank == 0 else 1)
    return rows.sum([1]).value, rows.shape.op("Gather", 1).cast(terms.dtype)


def _squared_error(start: Start, y: Tensor) -> None:
    wide = _widened(y)
    labels = _input(y.b, "labels", wide.dtype)
    error = wide - labels.reshape(y.shape)
    sums, count = _per_sample(error * error, y)
    start.labels, start.loss = labels.value.name, (y.b[sums] / count).value
    start.send(y, 2 * error / count)


def _cross_entropy(start: Start, y: Tensor, axis: int, soft: bool) -> None:
    b, softmax, kind = y.b, final_softmax(y.value), score_kind(y.value)
    z = _widened(y)
    labels = _input(b, "labels", z.dtype if soft else DataType.INT64)
    start.labels = labels.value.name
    if y.dims and y.dims[axis] == 1:
        raise GradientError(
            f"cross-entropy needs two or more classes, but {y.value.name!r} has one on axis "
            f"{axis}. Name the axis with `class_axis`, or use the mean squared error."
        )
    if soft:
        target = labels.reshape(y.shape)
    else:
        classes = labels.reshape(z.sum([axis], keepdims=True).shape)
        kept = ~classes.equal(IGNORED_LABEL)
        # Gather refuses a class that is out of range.
        checked = b.arange(y.size(axis)).op("Gather", b.where(kept, classes, 0))
        target = (_one_hot(checked, y, axis) & kept).cast(z.dtype)
    if softmax is not None and softmax.op == "Softmax":
        log_p = _from_softmax(start, y, target, softmax)
    elif kind is ScoreKind.PROBABILITIES:
        floored = _floored(y, [y.value])
        start.send(y, -target / floored)
        log_p = floored.op("Log")
        if (exact := from_logits(y)) is not None:
            # What the floor withholds goes straight to the logits.
            log_p = _widened(exact[0])
            start.seeds += exact[1](target * (z / floored - 1))
    elif softmax is not None:
        start.send(y, -target)
        log_p = z
    else:
        log_p = z.op("LogSoftmax", axis=axis)
        start.send(y, log_p.op("Exp") * target.sum([axis], keepdims=True) - target)
        if kind is ScoreKind.SIGMOIDS:
            start.notes.append(
                f"Warning: {y.value.name!r} is a sigmoid, whose classes do not exclude each other, "
                "and the cross-entropy takes it as logits. Name the tensor before it, or use the "
                "mean squared error."
            )
    start.loss, _ = _per_sample(b.where(target.equal(0), 0, -target * log_p), y)


def _floored(p: Tensor, forms: Sequence[ir.Value]) -> Tensor:
    """Probabilities, raised until their inverses fit the types of all their `forms`."""
    floors = {DataType.DOUBLE: 1e-300, DataType.FLOAT: 1e-30, DataType.FLOAT16: 1e-4}
    floor = max(floors.get(value.dtype or DataType.FLOAT, 1e-3) for value in forms)
    return _widened(p).op("Max", _widened(p).like(floor))


def _from_softmax(start: Start, y: Tensor, target: Tensor, softmax: FinalSoftmax) -> Tensor:
    """Seed a softmax's output, and return its logarithm.

    A probability can round to zero, where `-1 / p` times the softmax's derivative loses the whole
    gradient. What the floor on `p` withholds there goes straight to the logits.
    """
    b, node = y.b, softmax.node
    floored = _floored(y, [step.outputs[0] for step in (node, *softmax.between)])
    start.send(y, -target / floored)
    x = b[topology.inputs_of(node)[0]]
    # Quantised logits lack their zero point here, which a softmax does not see.
    scale = 1.0 if facts.is_float(x.value) else b[topology.inputs_of(node)[1]]
    logits = (_widened(x) * scale).cast(target.dtype)
    rows = logits.op("Flatten", axis=softmax.own_axis) if softmax.flattens else logits
    axis = -1 if softmax.flattens else softmax.own_axis
    log_p = rows.op("LogSoftmax", axis=axis)
    p = rows.op("Softmax", axis=axis)
    target, floored = (
        _layout_before(t, softmax.between).reshape_like(rows) for t in (target, floored)
    )
    rest = target * (1 - p / floored)
    direct = (p * rest.sum([axis], keepdims=True) - rest).reshape_like(x)
    start.send(x, direct * scale, origin_of(node))
    return _layout_after(log_p.reshape_like(x), softmax.between)


def _layout_before(x: Tensor, steps: Sequence[ir.Node]) -> Tensor:
    """`x`, which has the layout that `steps` give, in the layout that they take."""
    for node in reversed(steps):
        if node.op_type == "Transpose":
            perm = facts.attribute(node, "perm")
            x = x.op("Transpose", perm=perm and sorted(range(len(perm)), key=perm.__getitem__))
        else:
            x = x.reshape_like(x.b[topology.inputs_of(node)[0]])
    return x


def _layout_after(x: Tensor, steps: Sequence[ir.Node]) -> Tensor:
    """`x`, which has the layout that `steps` take, in the layout that they give."""
    for node in steps:
        if node.op_type == "Transpose":
            x = x.op("Transpose", perm=facts.attribute(node, "perm"))
        else:
            x = x.reshape_like(x.b[node.outputs[0]])
    return x
