"""Finds the layer that gives a model's scores, and replaces it where the task needs another."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from graphtap.analysis.tuning import transfer
from graphtap.analysis.tuning.features import pooled
from graphtap.analysis.tuning.learning_rates import typical_size
from graphtap.analysis.tuning.task import Task
from graphtap.compiler.names import ModelNames
from graphtap.compiler.objective_finder import ObjectiveFinder
from graphtap.errors import GraphtapError, InputError, listing
from graphtap.formats import editing
from graphtap.formats.source import Source
from graphtap.graph import facts, operators, topology
from graphtap.graph.facts import Array
from graphtap.graph.kinds import Kind
from graphtap.graph.rewrites.head import fresh_weights
from graphtap.graph.scores import class_axis, final_softmax, holds_probabilities, label_axis
from graphtap.graph.shapes.dims import Dim
from graphtap.graph.topology import name_of
from graphtap.model import Model

CHOICES = ("auto", "new", "keep")
# A head is edited in the author's graph, so each set also has MXNet's operators. Quantised forms
# are left out, since they cannot be trained.
_LINEAR = operators.named("Gemm MatMul Conv FullyConnected Convolution")
_SIGMOIDS = operators.SIGMOIDS.difference(operators.FORMS) | {"sigmoid", "LogisticRegressionOutput"}
_ACTIVATIONS = (
    _SIGMOIDS
    | operators.SOFTMAXES.difference(operators.FORMS)
    | operators.named("softmax log_softmax SoftmaxOutput SoftmaxActivation")
)
_POOLING = operators.named("GlobalAveragePool AveragePool ReduceMean Pooling mean")
_PASSING = (
    operators.MOVES
    | operators.CASTS
    | operators.RESIZES
    | operators.named(
        "_copy squeeze transpose UpSampling _contrib_BilinearResize2D LinearRegressionOutput "
        "MAERegressionOutput SVMOutput"
    )
)
# Enough to fit a linear layer, which training then refines.
_MOST_FITTED = 4096
_SURE_LOGIT = 2.0
# Where other layers train too, unrelated features may move a head's output by this share of a sure
# one. A probe gives rare features large weights, whose gradients would undo those layers.
# A head with few features needs larger weights, and may have `_FEW_FEATURES` / their number.
_MOST_GAIN, _FEW_FEATURES = 0.15, 32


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
class AdaptedModel:
    """A model that suits a task. `scores` is the tensor that the loss reads."""

    model: Model
    scores: str
    # The first values of a new head, by tensor name. The model does not hold them yet.
    fresh: dict[str, Array] = field(default_factory=dict)
    # The same head scaled down, to start from where other layers are trained too.
    damped: dict[str, Array] = field(default_factory=dict)
    # The largest learning rate for a new head, whose weights have a scale of their own.
    head_rate: float = np.inf
    # Whether the outputs still stand for the classes that they stood for.
    kept: bool = False
    # The model's output, if it is a sigmoid of `scores`.
    output: str | None = None
    # Whether scaling the weights of the new head scales the logits, and so keeps the classes.
    can_calibrate: bool = False

    @property
    def source(self) -> Source:
        return self.model.source

    def with_weights(self, arrays: Mapping[str, Array]) -> Source:
        held = {weight.name: weight.tensor for weight in self.source.outline.parameters.values()}
        typed = {name: np.array(a, held[name].dtype.numpy()) for name, a in arrays.items()}
        return editing.with_weights(self.source, typed)


def adapt(
    model: Model,
    task: Task,
    rows: Array,
    head: str,
    scores: str | None,
    seed: int,
    trains_head: bool = False,
) -> AdaptedModel:
    """The model, with a new head if it needs one. That head is fitted to the samples `rows`.

    If the caller `trains_head` in any case, one that a framework left untrained counts as new.
    """
    if head not in CHOICES:
        raise InputError(f"head is one of {listing(CHOICES)}, not {head!r:.60}.")
    source = editing.with_separate_weights(model.source)
    end = _score_output(source, task, scores)
    tail, old = _find_head(source, end)
    width, activations = _output_count(source, end), [n for n in tail if n.op_type in _ACTIVATIONS]
    counts = (
        task.classes
        and task.class_weights is None
        and task.numbered
        and not task.dense
        and len(task.present) > 2
    )
    if not task.loss_given and counts and width == 1 and not activations:
        task.as_regression()
    wanted = task.outputs
    # A sigmoid suits targets from 0 to 1, and a softmax only classes.
    sigmoid = bool(activations) and activations[-1].op_type in _SIGMOIDS
    bounded = task.classes is None and 0 <= task.labels[rows].min() <= task.labels[rows].max() <= 1
    suits = not activations or (bounded if sigmoid else task.classes is not None)
    # Binary cross-entropy reads the logits, whose gradient a saturated sigmoid would lose.
    output = end if task.multi and sigmoid else None
    logits = name_of(topology.inputs_of(activations[-1])[0]) if activations else end
    same = _outputs_fit_labels(source, task, end, width) and (suits or task.classes is not None)
    if task.new_classes:
        same = False
        task.note(f"{source.name} has no class {listing(map(repr, task.new_classes), 3)}.")
    if head == "keep" or (head == "auto" and same):
        if not (same or (task.classes and (width or 0) >= task.classes)):
            raise InputError(
                f"{end!r} has {width} outputs and the labels need {wanted}, so the head cannot be "
                "kept. Leave out `--head keep`."
            )
        if task.classes and width and task.classes < width:
            task.note(f"The labels are taken as some of the model's own {width:,} classes.")
        adapted = AdaptedModel(
            Model(source, model.runtime),
            end if suits and not output else logits,
            kept=True,
            output=output,
        )
        can_probe = width == wanted and not task.dense and (task.multi or not sigmoid)
        any_maker = trains_head and can_probe
        if head == "auto" and old and (untrained := _untrained(source, old, any_maker)):
            task.note(f"The head {_layer_name(source, old.weight)} is new, so it is trained too.")
            adapted.fresh = untrained
            if can_probe:
                _start_as_probe(adapted, old, task, rows, seed)
        return adapted
    weights = _fresh_head(source, old, wanted, seed) if old and old.plain else None
    new = weights and _with_new_head(source, weights, end if suits else logits, wanted, task)
    swapped = bool(new)
    if old and weights and new:
        end = end if suits else logits
        what = f"The head {_layer_name(source, old.weight)} is replaced"
    elif task.dense:
        raise InputError(
            f"the labels have {wanted} classes for each pixel or token, and {end!r} does not end "
            "in a layer that can be given as many. Name another output with `--scores`, or if they "
            "are the model's own classes, add `--head keep`."
        )
    else:
        features, output = old.features if old else logits, None
        new = editing.with_head(source, features, wanted, seed)
        end = name_of(new.model.graph.outputs[0])
        _, old = _find_head(new, end)
        assert old is not None
        held = {weight.name: weight for weight in new.outline.parameters.values()}
        weights = {name: held[name].numpy() for name in (old.weight, old.bias) if name}
        what = f"A layer {_layer_name(new, old.weight)} is added on the mean of {features!r}"
    adapted = AdaptedModel(
        Model(new, model.runtime), logits if output else end, weights, output=output
    )
    task.note(f"{what}, with {wanted} output{'' if wanted == 1 else 's'}, and is trained too.")
    if not task.dense and not (sigmoid and suits and swapped and not task.multi):
        _start_as_probe(adapted, old, task, rows, seed)
    return adapted


def _score_output(source: Source, task: Task, given: str | None) -> str:
    """The tensor that was `given`, or the output that looks most like scores for the labels."""
    if given is not None:
        return ObjectiveFinder(ModelNames(source)).scored_tensor(given)
    outputs = source.model.graph.outputs
    names = [name_of(v) for v in outputs if facts.is_float(v) and facts.is_tensor(v)]
    if not names:
        raise InputError(
            f"{source.name} has no floating-point output. Name the tensor of scores with "
            "`--scores` (`scores=` in Python)."
        )

    def suitability(name: str) -> tuple[bool, bool]:
        classifies = holds_probabilities(source.values[name]) == (task.classes is not None)
        return classifies, _output_count(source, name) == task.outputs

    return max(names, key=suitability)


def _output_count(source: Source, name: str) -> int | None:
    value = source.values[name]
    shape = facts.shape_of(value)
    if shape is None or len(shape) < 2:
        return None if shape is None else 1
    width = shape[class_axis(source.standard.graph, value, None, source.axes)]
    return width if isinstance(width, int) else None


def _sample_shape(source: Source, scores: ir.Value) -> list[Dim]:
    """The shape of one sample's scores."""
    samples = label_axis(source.axes, scores)
    return [dim for axis, dim in enumerate(facts.shape_of(scores) or ()) if axis != samples]


def _outputs_fit_labels(source: Source, task: Task, end: str, width: int | None) -> bool:
    """Whether the labels are for the outputs that the model has."""
    value = source.values[end]
    shape = _sample_shape(source, value)
    long = [dim for dim in shape if dim != 1]
    if task.classes is None:
        sizes = [int(size) for size in np.array(task.labels.shape)[1:] if size != 1]
        return len(long) == len(sizes) and all(
            d == s or (not isinstance(d, int) and len(sizes) > 1)
            for d, s in zip(long, sizes, strict=True)
        )
    if width is None:
        return final_softmax(value) is not None or not shape
    # Numbers with gaps are some of the model's own classes, unless they just count from 1.
    gaps = task.numbered and task.classes < width and (np.diff(task.present, prepend=0) > 1).any()
    own = width == task.classes or bool(gaps and _find_head(source, end)[1] is not None)
    return own and task.dense == (len(long) > 1)


def _find_head(source: Source, end: str) -> tuple[list[ir.Node], Head | None]:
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
        elif node.op_type not in _PASSING | _POOLING | _ACTIVATIONS or not data or bias:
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


def _layer_name(source: Source, weight: str) -> str:
    return repr(
        next(p.layer or p.path for p in source.outline.parameters.values() if p.name == weight)
    )


def _untrained(source: Source, head: Head, any_maker: bool) -> dict[str, Array]:
    """The weights of a head, if it is still as `cut` made it, or with `any_maker` a framework."""
    held = {weight.name: weight for weight in source.outline.parameters.values()}
    if not head.plain or not head.bias:
        return {}
    weight, bias = held[head.weight].numpy(), held[head.bias].numpy()
    outputs = weight.shape[head.axis]
    made = _fresh_head(source, head, outputs, 0)
    if not any_maker:
        return made if not bias.any() and np.array_equal(made[head.weight], weight) else {}
    # Most frameworks start a bias at zero. PyTorch draws both evenly, up to 1 / sqrt(inputs).
    edge = float(max(np.abs(weight).max(), np.abs(bias).max())) * np.sqrt(weight.size / outputs)
    return made if not bias.any() or 0.95 < edge < 1.001 else {}


def _fresh_head(source: Source, head: Head, outputs: int, seed: int) -> dict[str, Array]:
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


def _with_new_head(
    source: Source, weights: Mapping[str, Array], end: str, outputs: int, task: Task
) -> Source | None:
    """The model with a head of another size. None if later nodes have the old size built in."""
    try:
        new = editing.with_weights(source, weights)
        if not new.outline.values[end][0].is_graph_output():
            new = editing.cut(new, end)
    except GraphtapError:
        return None
    value, old = new.values[end], source.values[end]
    long = [dim for dim in _sample_shape(new, value) if dim != 1]
    batch = (facts.shape_of(value) or ())[:1] == (facts.shape_of(old) or ())[:1]
    return (
        new
        if _output_count(new, end) == outputs and batch and task.dense == (len(long) > 1)
        else None
    )


def _start_as_probe(adapted: AdaptedModel, head: Head, task: Task, rows: Array, seed: int) -> None:
    """Set a new head's first weights to those of a linear probe.

    A random head would send back gradients that undo the features.
    """
    weight = np.moveaxis(adapted.fresh[head.weight], head.axis, 0)
    chosen = np.sort(task.stratified_order(rows, np.random.default_rng(seed))[:_MOST_FITTED])
    # MXNet's dense layer flattens its input itself.
    shape = facts.shape_of(adapted.source.values[head.features]) or ()
    flattens = weight.ndim == 2 and len(shape) > 2 and weight[0].size not in shape[1:]
    chosen, found = pooled(
        adapted.model, task, [head.features], chosen, None if flattens else "mean"
    )
    features = found[head.features].reshape(len(chosen), -1)
    if features.shape[1] != weight[0].size or len(chosen) < 3:
        return
    targets = task.targets(chosen, task.outputs)
    probe, scale = transfer.probe(features, targets), 1.0
    if task.multi:
        # The probe gives probabilities, and the logit of a half is 0.
        probe.bias, scales = probe.bias - 0.5, np.geomspace(2, 32, 17)
        scale = transfer.best_scale(probe.held_out - 0.5, targets, scales, exclusive=False)
    elif task.classes is not None:
        scale = transfer.best_scale(probe.held_out, targets, np.geomspace(1, 16, 17))
    if task.class_weights is not None and task.classes is not None:
        probe.bias += np.log(task.class_weights) / scale
    adapted.can_calibrate = not task.is_regression and head.plain
    if head.bias is None:
        # The features' mean stands in for the bias.
        centre = features.mean(0, dtype=np.float64)
        probe.weight += np.outer(probe.bias, centre) / max(centre @ centre, 1e-30)
    arrays = {head.weight: np.moveaxis(scale * probe.weight.reshape(weight.shape), 0, head.axis)}
    if head.bias is not None:
        arrays[head.bias] = scale * probe.bias.reshape(adapted.fresh[head.bias].shape)
    adapted.fresh |= {name: np.ascontiguousarray(array) for name, array in arrays.items()}
    sure = np.sqrt(task.variance.mean()) if task.is_regression else _SURE_LOGIT
    usual = sure / (np.sqrt(features.shape[1]) * (typical_size(features) or 1))
    largest = usual * max(_MOST_GAIN, _FEW_FEATURES / features.shape[1])
    damping = float(min(largest / (typical_size(arrays[head.weight]) or 1), 1))
    adapted.damped = {name: damping * array for name, array in adapted.fresh.items()}
    if task.is_regression and head.bias is not None:
        centre = targets.mean(0).reshape(arrays[head.bias].shape)
        adapted.damped[head.bias] += (1 - damping) * centre
    # The probe is near zero if the features say nothing yet, and must be able to grow.
    adapted.head_rate = float(max(0.015 * usual, 0.02 * typical_size(adapted.damped[head.weight])))
