"""Finds the layer that gives a model's scores, and replaces it where the task needs another."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from graphtap.analysis.tuning import transfer
from graphtap.analysis.tuning.features import pooled
from graphtap.analysis.tuning.task import Task
from graphtap.compiler.request import Request
from graphtap.errors import GraphtapError, InputError, listing
from graphtap.formats import editing
from graphtap.formats.source import Source
from graphtap.graph import facts, topology
from graphtap.graph.facts import Array
from graphtap.graph.kinds import Kind
from graphtap.graph.rewrites.cut import fresh_weights
from graphtap.graph.scores import class_axis, holds_probabilities, squashing
from graphtap.graph.shapes.shape_rules import operators
from graphtap.graph.topology import name_of
from graphtap.model import Model

CHOICES = ("auto", "new", "keep")
# Operators of ONNX, then those of MXNet.
_LINEAR = operators("Gemm MatMul Conv FullyConnected Convolution")
_SIGMOIDS = operators("Sigmoid sigmoid LogisticRegressionOutput")
_SQUASHING = _SIGMOIDS | operators(
    "Softmax LogSoftmax softmax log_softmax SoftmaxOutput SoftmaxActivation"
)
_POOLING = operators("GlobalAveragePool AveragePool ReduceMean Pooling mean")
_PASSING = operators(
    "Identity Cast Dropout Reshape Flatten Squeeze Unsqueeze Transpose Resize Upsample "
    "_copy squeeze transpose UpSampling _contrib_BilinearResize2D LinearRegressionOutput "
    "MAERegressionOutput SVMOutput"
)
# Enough to fit a linear layer, which training then refines.
_MOST_FITTED = 4096
_SURE_LOGIT = 2.0


@dataclass
class Head:
    """A linear layer, by tensor names. `axis` is that of the outputs in its weight."""

    features: str
    weight: str
    bias: str | None
    axis: int = 0
    # Whether its output is the scores, and nothing scales, clips or shares its weights.
    plain: bool = True


@dataclass
class Fitted:
    """A model that suits a task. `scores` is the tensor that the loss reads."""

    model: Model
    scores: str
    # The first values of a new head, by tensor name. The model does not hold them yet.
    fresh: dict[str, Array] = field(default_factory=dict)
    # A new head has a scale of its own, and steps that suit other weights could wreck it.
    head_rate: float = np.inf

    @property
    def source(self) -> Source:
        return self.model.source

    def with_weights(self, arrays: Mapping[str, Array]) -> Source:
        held = {weight.name: weight.tensor for weight in self.source.outline.parameters.values()}
        typed = {name: np.array(a, held[name].dtype.numpy()) for name, a in arrays.items()}
        return editing.with_weights(self.source, typed)


def fit(model: Model, task: Task, rows: Array, head: str, output: str | None, seed: int) -> Fitted:
    """The model, with a new head if it needs one. That head is fitted to the samples `rows`."""
    if head not in CHOICES:
        raise InputError(f"head is one of {listing(CHOICES)}, not {head!r:.60}.")
    source = editing.with_separate_weights(model.source)
    end = _output(source, task, output)
    tail, old = _head(source, end)
    width, squashed = _width(source, end), [n for n in tail if n.op_type in _SQUASHING]
    counts = task.classes and task.numbered and not task.dense and len(task.present) > 2
    if not task.loss_given and counts and width == 1 and not squashed:
        task.as_measurements()
    wanted = task.outputs
    # A sigmoid suits targets from 0 to 1, and a softmax only classes.
    sigmoid = bool(squashed) and squashed[-1].op_type in _SIGMOIDS
    bounded = task.classes is None and 0 <= task.labels[rows].min() <= task.labels[rows].max() <= 1
    suits = not squashed or (bounded if sigmoid else task.classes is not None)
    logits = name_of(topology.inputs_of(squashed[-1])[0]) if squashed else end
    same = _same(source, task, end, width) and (suits or task.classes is not None)
    if head == "keep" or (head == "auto" and same):
        if not (same or (task.classes and (width or 0) >= task.classes)):
            raise InputError(
                f"{end!r} has {width} outputs and the labels need {wanted}, so the head cannot be "
                "kept. Leave out `--head keep`."
            )
        if task.classes and width and task.classes < width:
            task.note(f"The labels are taken as some of the model's own {width:,} classes.")
        fitted = Fitted(Model(source, model.runtime), end if suits else logits)
        if head == "auto" and old and (untrained := _untrained(source, old)):
            task.note(f"The head {_layer(source, old.weight)} is new, so it is trained too.")
            fitted.fresh = untrained
            _start_as_probe(fitted, old, task, rows, seed)
        return fitted
    weights = _resized(source, old, wanted, seed) if old and old.plain else None
    new = weights and _swapped(source, weights, end if suits else logits, wanted, task)
    swapped = bool(new)
    if old and weights and new:
        end = end if suits else logits
        what = f"The head {_layer(source, old.weight)} is replaced"
    elif task.dense:
        raise InputError(
            f"the labels have {wanted} classes for each pixel or token, and {end!r} does not end "
            "in a layer that can be given as many. Name another output with `--scores`, or if they "
            "are the model's own classes, add `--head keep`."
        )
    else:
        features = old.features if old else logits
        new = editing.with_head(source, features, wanted, seed)
        end = name_of(new.model.graph.outputs[0])
        _, old = _head(new, end)
        assert old is not None
        held = {weight.name: weight for weight in new.outline.parameters.values()}
        weights = {name: held[name].numpy() for name in (old.weight, old.bias) if name}
        what = f"A layer {_layer(new, old.weight)} is added on the mean of {features!r}"
    fitted = Fitted(Model(new, model.runtime), end, weights)
    task.note(f"{what}, with {wanted} output{'s' * (wanted != 1)}, and is trained too.")
    if not task.dense and not (sigmoid and suits and swapped):
        _start_as_probe(fitted, old, task, rows, seed)
    return fitted


def _output(source: Source, task: Task, given: str | None) -> str:
    """Of several outputs, the one that looks most like scores for these labels."""
    if given is not None:
        return Request(source).scored_tensor(given)
    outputs = source.model.graph.outputs
    names = [name_of(v) for v in outputs if facts.is_float(v) and facts.is_tensor(v)]
    if not names:
        raise InputError(
            f"{source.name} has no floating-point output. Name the tensor of scores with "
            "`--scores` (`scores=` in Python)."
        )

    def likeness(name: str) -> tuple[bool, bool]:
        classifies = holds_probabilities(source.values[name]) == (task.classes is not None)
        return classifies, _width(source, name) == task.outputs

    return max(names, key=likeness)


def _width(source: Source, name: str) -> int | None:
    value = source.values[name]
    shape = facts.shape_of(value)
    if shape is None or len(shape) < 2:
        return None if shape is None else 1
    width = shape[class_axis(source.standard.graph, value, None, source.axes)]
    return width if isinstance(width, int) else None


def _same(source: Source, task: Task, end: str, width: int | None) -> bool:
    """Whether the labels are for the outputs that the model has."""
    value = source.values[end]
    shape = [
        d for a, d in enumerate(facts.shape_of(value) or ()) if a != (source.axes.batch(value) or 0)
    ]
    long = [dim for dim in shape if dim != 1]
    if task.classes is None:
        sizes = [int(size) for size in np.array(task.labels.shape)[1:] if size != 1]
        return len(long) == len(sizes) and all(
            d == s or (not isinstance(d, int) and len(sizes) > 1)
            for d, s in zip(long, sizes, strict=True)
        )
    if width is None:
        return squashing(value) is not None or not shape
    # Numbers with gaps are some of the model's own classes, unless they just count from 1.
    gaps = task.numbered and task.classes < width and (np.diff(task.present, prepend=0) > 1).any()
    own = width == task.classes or bool(gaps and _head(source, end)[1] is not None)
    return own and task.dense == (len(long) > 1)


def _head(source: Source, end: str) -> tuple[list[ir.Node], Head | None]:
    """The weightless steps before an output, last first, and the linear layer before them."""
    outline, tail = source.outline, list[ir.Node]()
    weights = {weight.name: weight for weight in outline.parameters.values()}
    node, plain, bias = outline.values[end][0].producer(), True, None
    while node is not None and node.op_type not in _LINEAR:
        data = [v for v in topology.inputs_of(node) if outline.kinds[v] is Kind.DATA]
        own = [name_of(v) for v in topology.inputs_of(node) if v.name in weights]
        pooled_after = any(step.op_type in _POOLING for step in tail)
        if node.op_type == "Add" and len(data) == len(own) == 1 and bias is None:
            bias = own[0]
        elif node.op_type in ("Relu", "Activation") and pooled_after:
            # As in SqueezeNet.
            plain = False
        elif node.op_type not in _PASSING | _POOLING | _SQUASHING or not data or bias:
            return tail, None
        tail.append(node)
        node = data[0].producer()
    if node is None or outline.kinds[topology.inputs_of(node)[1]] is not Kind.CONSTANT:
        return tail, None
    features, *own = map(name_of, topology.inputs_of(node))
    own += [bias] if bias else []
    alone = all(n in weights and len(outline.values[n][0].uses()) == 1 for n in own)
    unscaled = all(facts.attribute(node, key, 1) == 1 for key in ("alpha", "beta", "group"))
    columns = node.op_type in ("Gemm", "MatMul") and not facts.attribute(node, "transB", 0)
    plain = plain and alone and unscaled and len(own) < 3
    return tail, Head(features, own[0], own[1] if own[1:] else None, int(columns), plain)


def _layer(source: Source, weight: str) -> str:
    return repr(
        next(p.layer or p.path for p in source.outline.parameters.values() if p.name == weight)
    )


def _untrained(source: Source, head: Head) -> dict[str, Array]:
    """The weights of a head that is still as `cut` made it."""
    held = {weight.name: weight for weight in source.outline.parameters.values()}
    if not head.plain or not head.bias or held[head.bias].numpy().any():
        return {}
    made = _resized(source, head, held[head.weight].numpy().shape[head.axis], 0)
    return made if np.array_equal(made[head.weight], held[head.weight].numpy()) else {}


def _resized(source: Source, head: Head, outputs: int, seed: int) -> dict[str, Array]:
    held = {weight.name: weight.tensor for weight in source.outline.parameters.values()}
    rest = list(held[head.weight].shape.numpy())
    old = rest.pop(head.axis)
    weight, bias = fresh_weights(outputs, int(np.prod(rest)), seed)
    arrays = {head.weight: np.moveaxis(weight.reshape(outputs, *rest), 0, head.axis)}
    if head.bias is not None:
        shape = list(held[head.bias].shape.numpy())
        shape = shape if old in shape else [old]
        shape[shape.index(old)] = outputs
        arrays[head.bias] = bias.reshape(shape)
    return {name: np.array(a, held[name].dtype.numpy(), order="C") for name, a in arrays.items()}


def _swapped(
    source: Source, weights: Mapping[str, Array], end: str, outputs: int, task: Task
) -> Source | None:
    """The model with a head of another size, unless what follows it has the old size built in."""
    try:
        new = editing.with_weights(source, weights)
        if not new.outline.values[end][0].is_graph_output():
            new = editing.cut(new, end)
    except GraphtapError:
        return None
    value, old = new.values[end], source.values[end]
    long = [
        d
        for a, d in enumerate(facts.shape_of(value) or ())
        if a != (new.axes.batch(value) or 0) and d != 1
    ]
    batch = (facts.shape_of(value) or ())[:1] == (facts.shape_of(old) or ())[:1]
    return new if _width(new, end) == outputs and batch and task.dense == (len(long) > 1) else None


def _start_as_probe(fitted: Fitted, head: Head, task: Task, rows: Array, seed: int) -> None:
    """A random head sends back gradients that undo the features, so it starts as a linear probe."""
    weight = np.moveaxis(fitted.fresh[head.weight], head.axis, 0)
    chosen = np.sort(task.spread(rows, np.random.default_rng(seed))[:_MOST_FITTED])
    # MXNet's dense layer flattens its input itself.
    shape = facts.shape_of(fitted.source.values[head.features]) or ()
    flattens = weight.ndim == 2 and len(shape) > 2 and weight[0].size not in shape[1:]
    chosen, found = pooled(
        fitted.model, task, [head.features], chosen, None if flattens else "mean"
    )
    features = found[head.features].reshape(len(chosen), -1)
    if features.shape[1] != weight[0].size or len(chosen) < 3:
        return
    targets = task.targets(chosen, task.classes)
    probe, scale = transfer.probe(features, targets), 1.0
    if task.classes is not None:
        scale = transfer.best_scale(probe.held_out, targets, np.geomspace(1, 16, 17))
    if head.bias is None:
        # The features' mean stands in for the bias.
        centre = features.mean(0, dtype=np.float64)
        probe.weight += np.outer(probe.bias, centre) / max(centre @ centre, 1e-30)
    arrays = {head.weight: np.moveaxis(scale * probe.weight.reshape(weight.shape), 0, head.axis)}
    if head.bias is not None:
        arrays[head.bias] = scale * probe.bias.reshape(fitted.fresh[head.bias].shape)
    fitted.fresh |= {name: np.ascontiguousarray(array) for name, array in arrays.items()}
    # The probe is near zero if the features say nothing yet, and must be able to grow.
    spread = _SURE_LOGIT if task.classes else np.sqrt(task.variance.mean())
    needed = spread / (np.sqrt(features.shape[1]) * (typical_size(features) or 1))
    fitted.head_rate = 0.02 * max(typical_size(arrays[head.weight]), needed)


def typical_size(array: Array) -> float:
    return float(np.sqrt(np.square(array, dtype=np.float64).mean()))
