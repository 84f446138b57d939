"""Checks graphtap's gradients against central differences of the model's own forward pass.

    check_op("Softmax", randn(2, 3), axis=0)
    check_model(model, {"x": x})

Both try static shapes, dynamic shapes and unknown ranks, with the inputs that have no gradient
both as constants and fed, in float16, float32 and float64. They return a `Coverage`: what ran, and
at which tolerance. They fail if less ran than `RUNTIME_LIMITS` and `FLOAT32_DIFFERENCES` explain.

The first model with each set of operators also has its second derivatives checked. To check those
of every model, set GRAPHTAP_SECOND_ORDER=1.
"""

import copy
import functools
import itertools
import os
import warnings
from dataclasses import dataclass

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator
from onnxruntime.capi import onnxruntime_pybind11_state as status

import graphtap as gt
from graphtap.graph.operators import named
from graphtap.graph.topology import all_nodes
from harness.onnx_models import build

# The type, what the model declares of its inputs' shapes, and whether settings are constants.
VARIANTS = [
    (np.float32, "static", True),
    (np.float32, "dynamic", True),
    (np.float32, "unknown", True),
    (np.float32, "unknown", False),
    (np.float64, "dynamic", False),
    (np.float16, "static", False),
]
# As shares of the largest slope, by the type that the gradient is computed in.
TOLERANCE = {np.float16: 1e-2, np.float32: 1e-4, np.float64: 1e-6}
# What rounding leaves of terms near 1 that cancel, however small the slope: in a float32 gradient,
# and in the differences that a float64 one is compared with.
ROUNDING = (1e-6, 2e-9)
NEWEST_OPSET = 28
# Larger inputs are checked on this many random elements.
SAMPLED = 48

# Forward passes that the runtime refuses in some variants, by operator: the types, or the
# declarations of shapes, that may be left out. Lacking a float16 or float64 kernel needs no entry.
RUNTIME_LIMITS = {
    # The runtime's shape inference, or its kernel, needs to know sizes or ranks.
    "CausalConvWithState": {"dynamic", "unknown"},
    "EmbedLayerNormalization": {"dynamic", "unknown"},
    "LinearAttention": {"unknown"},
    "MatMulNBits": {"dynamic", "unknown"},
    "Pad": {"dynamic"},
    "Scan": {"unknown"},
    # The kernel is declared for the type, and then fails.
    "GRU": {np.float64},
    "LSTM": {np.float64},
    "Resize": {np.float64},
    "ScatterElements": {np.float16},
    "ScatterND": {np.float16},
}
# Operators that neither the runtime nor ONNX's reference always evaluates in float64. Only a model
# with one of these may be compared with float32 differences, at a tolerance of 3e-3.
FLOAT32_DIFFERENCES = named(
    "Attention AveragePool BiasGelu CausalConvWithState ConvTranspose EmbedLayerNormalization Erf "
    "FusedGemm GRU Gelu GroupNormalization GroupQueryAttention LSTM LayerNormalization "
    "LinearAttention LpPool MatMulNBits MaxRoiPool MultiHeadAttention RNN Resize RotaryEmbedding "
    "SimplifiedLayerNormalization SkipLayerNormalization SkipSimplifiedLayerNormalization Upsample"
)
# Their gradients refuse to be differentiated, by the words of the error.
FIRST_ORDER_ONLY = ("CumProd", "a scatter with the reduction 'mul'")
FLOAT32_EVALUATOR = "runtime, float32"
NO_KERNEL = "the runtime has no kernel for this type"
INEXACT = "the type does not hold the inputs exactly"
_checked_twice = set()
_RUNTIME_ERRORS = (
    status.Fail,
    status.InvalidArgument,
    status.InvalidGraph,
    status.NotImplemented,
    status.RuntimeException,
)


@dataclass
class Coverage:
    """What one check compared."""

    # What took the differences, and why each more exact evaluator could not.
    evaluator: str
    rejected: list[str]
    # The tolerance of each variant that was compared, and the reason for each that was not.
    tolerances: dict[tuple, float]
    skipped: dict[tuple, str]

    def assert_explained(self, model):
        """Fail if a variant was left out, or the tolerance loosened, for no listed reason."""
        ops = {node.op_type for node in all_nodes(ir.from_proto(model).graph)}
        allowed = set().union(*(RUNTIME_LIMITS.get(op, ()) for op in ops))
        for (dtype, shapes, _), reason in self.skipped.items():
            expected = reason in (NO_KERNEL, INEXACT) and dtype is not np.float32
            assert expected or allowed & {dtype, shapes}, (
                f"{dtype.__name__} with {shapes} shapes was not checked: {reason}"
            )
        assert self.evaluator != FLOAT32_EVALUATOR or ops & FLOAT32_DIFFERENCES, (
            f"differences were taken in float32, at a looser tolerance: {self.rejected}"
        )


class NotRunnable(Exception):
    """The runtime cannot run the forward pass, so there is nothing to check."""


class NoSlope(NotRunnable):
    """Differences give no slope at any element that was tried."""


def is_float(x):
    return isinstance(x, np.ndarray) and x.dtype.type in TOLERANCE


def _is_number(y):
    """Not infinite, and not the lowest float32 either, which masks use for infinity."""
    return np.abs(y.astype(np.float64)) < 1e38


def one_node(op_type, *inputs, outputs=1, opset=21, domain="", **attrs):
    """A model of one node with inputs x0, x1... and outputs y0, y1..., and its feeds."""
    feeds = {f"x{i}": np.asarray(x) for i, x in enumerate(inputs) if x is not None}
    names = ["" if x is None else f"x{i}" for i, x in enumerate(inputs)]
    results = [f"y{i}" for i in range(outputs)]
    node = helper.make_node(op_type, names, results, domain=domain, **attrs)
    specs = {name: (x.dtype, x.shape) for name, x in feeds.items()}
    domains = {domain: 1} if domain else {}
    return build([node], specs, results, opset=opset, **domains), feeds


def check_op(op_type, *inputs, wrt=None, variants=VARIANTS, **options):
    """Check one node. An input of None is left out. `wrt` lists the inputs that have a gradient,
    by index; by default, all the floating-point ones. `options` are those of `one_node`."""
    model, feeds = one_node(op_type, *inputs, **options)
    names = [k for k, x in feeds.items() if is_float(x)] if wrt is None else [f"x{i}" for i in wrt]
    feeds |= {name: feeds[name].astype(np.float16).astype(np.float32) for name in names}
    return check_model(model, feeds, names, variants)


def check_model(model, feeds, wrt=None, variants=VARIANTS):
    """`compare_gradients`, which must also have covered all that the runtime allows."""
    coverage = compare_gradients(model, feeds, wrt, variants)
    coverage.assert_explained(model)
    operators = frozenset(node.op_type for node in all_nodes(ir.from_proto(model).graph))
    if operators not in _checked_twice or os.environ.get("GRAPHTAP_SECOND_ORDER"):
        _checked_twice.add(operators)
        compare_second_order(model, feeds, wrt, *next(iter(coverage.tolerances))[1:])
    return coverage


def compare_gradients(model, feeds, wrt=None, variants=VARIANTS):
    """Check the gradients of the inputs `wrt`, with a random cotangent on each float output."""
    wrt = [name for name, x in feeds.items() if is_float(x)] if wrt is None else wrt
    evaluator, outputs, rejected = _evaluator(model, feeds, wrt)
    rng = np.random.default_rng(0)
    cotangents = {
        name: (np.asarray(rng.standard_normal(y.shape), np.float16) * _is_number(y))
        for name, y in outputs.items()
        if is_float(y)
    }
    slopes = {name: _slopes(evaluator, name, cotangents, rng) for name in wrt}
    tried = any(y.size for y in cotangents.values()) and any(feeds[name].size for name in wrt)
    if tried and not any(places.size for places, *_ in slopes.values()):
        raise NoSlope("there is no slope to compare with")
    floor = 0.01 * max(np.abs(bounds).max(initial=1e-2) for _, *bounds in slopes.values())
    coverage = Coverage(evaluator.name, rejected, {}, {})
    for key in variants:
        dtype, shapes, constants = key
        given = _cast(feeds, wrt, dtype)
        if not all(np.array_equal(given[name], feeds[name], equal_nan=True) for name in wrt):
            coverage.skipped[key] = INEXACT
            continue
        variant, given = _declared(model, given, wrt, shapes, constants)
        try:
            types = {
                name: getattr(y, "dtype", None) for name, y in _runtime(variant)(given).items()
            }
        except _RUNTIME_ERRORS as error:
            no_kernel = isinstance(error, status.NotImplemented) or "Type Error" in str(error)
            coverage.skipped[key] = NO_KERNEL if no_kernel else str(error)
            continue
        seeds = {name: np.asarray(c, types[name]) for name, c in cotangents.items()}
        grads = gt.extract(variant, given, select=wrt, grad=seeds).grads
        narrowest = max(TOLERANCE[np.dtype(t).type] for t in (dtype, *map(types.get, seeds)))
        tolerance = coverage.tolerances[key] = max(narrowest, evaluator.error)
        for name in wrt:
            label = f"{name} in {dtype.__name__}, {shapes} shapes, constants={constants}"
            assert (grads[name].shape, grads[name].dtype) == (feeds[name].shape, dtype), label
            _compare(grads[name], *slopes[name], tolerance, floor, label)
    if not coverage.tolerances:
        raise NotRunnable(f"the runtime runs no variant: {set(coverage.skipped.values())}")
    return coverage


def compare_second_order(model, feeds, wrt=None, shapes="static", constants=True):
    """Check a Hessian-vector product against differences of the first gradient.

    The cotangents are variables too, and a third of them are zero, where a guard could drop a term.
    Returns the number of elements that were compared.
    """
    wrt = [name for name, x in feeds.items() if is_float(x)] if wrt is None else wrt
    variant, given = _declared(model, feeds, wrt, shapes, constants)
    outputs = {name: y for name, y in _runtime(variant)(given).items() if is_float(y)}
    loaded, rng = gt.load(variant), np.random.default_rng(0)
    variables, score = {name: loaded[name] for name in wrt}, 0
    for name, y in outputs.items():
        kept = _is_number(y) & (rng.random(y.shape) > 1 / 3)
        given[f"c_{name}"] = np.asarray(rng.standard_normal(y.shape) * kept, y.dtype)
        sizes = y.shape if shapes != "unknown" else [None] * y.ndim
        variables[f"c_{name}"] = gt.placeholder(f"c_{name}", sizes, dtype=y.dtype)
        score = score + (loaded[name] * variables[f"c_{name}"]).sum()
    ways = {k: np.asarray(rng.uniform(-1, 1, given[k].shape), given[k].dtype) for k in variables}
    first = {name: gt.grad(score, x) for name, x in variables.items()}
    along = sum((first[name] * ways[name]).sum() for name in first)
    second = {f"second_{name}": gt.grad(along, x) for name, x in variables.items()}
    try:
        tap = loaded.tap({f"first_{name}": g for name, g in first.items()} | second, outputs=False)
    except gt.GradientError as error:
        assert any(f"gradient of {op} cannot" in str(error) for op in FIRST_ORDER_ONLY), error
        return 0

    def moved(step):
        return tap(given | {k: np.asarray(given[k] + step * way) for k, way in ways.items()}).values

    narrowest = max(np.finfo(given[name].dtype).eps for name in variables)
    step, compared = max(float(narrowest) ** 0.5 * 16, 2e-3), 0
    runs = [moved(step * k) for k in (-1, -0.5, 0, 0.5, 1)]
    for name in variables:
        found = runs[2][f"second_{name}"].astype(np.float64)
        if any(run[f"first_{name}"].shape != found.shape for run in runs):
            continue
        series = np.stack([run[f"first_{name}"] for run in runs]).astype(np.float64)
        with np.errstate(all="ignore"):
            slopes = np.diff(series, axis=0) / (step / 2)
            expected = (slopes[1] + slopes[2]) / 2
            size = np.abs(series).max(initial=1, where=np.abs(series) < 1e30)
            slack = 5e-3 * np.abs(expected) + 10 * max(narrowest, 1e-7) * size / step
            # A kink or a pole on the way shows as slopes that do not change evenly.
            smooth = np.abs(np.diff(slopes, 2, axis=0)).max(axis=0) <= slack
            wrong = smooth & ~(np.abs(found - expected) <= slack)
        assert not wrong.any(), (
            f"second order of {name}, {shapes} shapes: at {np.flatnonzero(wrong)[:4]} found "
            f"{found[wrong][:4]}, expected {np.asarray(expected)[wrong][:4]}"
        )
        compared += int(np.sum(smooth))
    return compared


def gradients(op_type, *inputs, cotangent=1.0, **options):
    """The gradients of one node's float inputs, for cases where differences cannot be taken."""
    model, feeds = one_node(op_type, *inputs, **options)
    wrt = [name for name, x in feeds.items() if is_float(x)]
    y = _runtime(model)(feeds)["y0"]
    seed = np.broadcast_to(np.asarray(cotangent, y.dtype), y.shape).copy()
    grads = gt.extract(model, feeds, select=wrt, grad={"y0": seed}).grads
    return [grads[name] for name in wrt]


def _compare(grad, places, low, high, tolerance, floor, label):
    found = grad.ravel()[places].astype(np.float64)
    slack = tolerance * max(np.abs((low + high) / 2).max(initial=0), floor)
    slack = max(slack, ROUNDING[grad.dtype == np.float64])
    wrong = ~((low - slack <= found) & (found <= high + slack))
    assert not wrong.any(), (
        f"{label}: at {places[wrong][:4]} found {found[wrong][:4]}, "
        f"expected {low[wrong][:4]} to {high[wrong][:4]}"
    )


@dataclass
class _Evaluator:
    name: str
    run: object
    feeds: dict
    step: float
    error: float


def _evaluator(model, feeds, wrt):
    """The most exact evaluator that agrees with the runtime, the outputs, and those rejected."""
    fallbacks = [(_widened(model, np.float32), _cast(feeds, wrt, np.float32)), (model, feeds)]
    for fallback, single in fallbacks:
        try:
            plain = _runtime(_declared(fallback, single, wrt)[0])
            outputs = plain(single)
            break
        except _RUNTIME_ERRORS as cause:
            if single is feeds:
                raise NotRunnable(str(cause)) from cause
    floats = [name for name, x in feeds.items() if is_float(x)]
    rejected = []
    widened = [(_widened(model, np.float64), floats), (model, wrt)]
    for (name, opened), (wide, names) in itertools.product(_EXACT.items(), widened):
        try:
            double = _cast(feeds, names, np.float64)
            run = opened(_declared(wide, double, wrt)[0])
            if agree(run(double), outputs) and _resolves(run, double, wrt):
                return _Evaluator(name, run, double, 1e-6, 1e-6), outputs, rejected
            rejected.append(f"{name}: it disagrees with the runtime, or rounds to float32")
        except Exception as error:  # ONNX's reference raises errors of any type.
            rejected.append(f"{name}: {error!r:.200}")
    return _Evaluator(FLOAT32_EVALUATOR, plain, single, 1e-2, 3e-3), outputs, rejected


def _widened(model, dtype):
    """A copy with `dtype` in place of narrower floats, in constants, casts and declarations."""
    kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))

    def widen(message):
        if isinstance(message, onnx.TensorProto) and message.data_type in _NARROW:
            wide = numpy_helper.to_array(message).astype(dtype)
            message.CopyFrom(numpy_helper.from_array(wide, message.name))
        elif isinstance(message, onnx.TypeProto.Tensor) and message.elem_type in _NARROW:
            message.elem_type = kind
        elif isinstance(message, onnx.AttributeProto) and message.name == "value_float":
            wide = numpy_helper.from_array(np.array(message.f, dtype))
            message.CopyFrom(helper.make_attribute("value", wide))
        elif isinstance(message, onnx.AttributeProto) and message.i in _NARROW:
            if message.name in ("to", "softmax_precision"):
                message.i = kind
        else:
            for field, value in message.ListFields():
                if field.message_type is not None:
                    for child in [value] if hasattr(value, "ListFields") else value:
                        widen(child)

    wide = copy.deepcopy(model)
    widen(wide)
    return wide


def agree(found, expected):
    return all(
        found[name].shape == y.shape
        and np.allclose(found[name][_is_number(y)], y[_is_number(y)], 1e-3, TOLERANCE[y.dtype.type])
        for name, y in expected.items()
        if is_float(y)
    )


def _resolves(run, feeds, wrt):
    """Whether an evaluator works in float64 throughout: some round to float32 on the way."""
    rng = np.random.default_rng(1)
    nudges = {name: feeds[name] * rng.uniform(0.5, 1, feeds[name].shape) for name in wrt}
    runs = [
        run(feeds | {name: np.asarray(feeds[name] + t * nudges[name]) for name in wrt})
        for t in np.arange(1, 9) * 3.3e-7
    ]
    series = [np.stack([r[name] for r in runs]) for name, y in runs[0].items() if is_float(y)]
    with np.errstate(all="ignore"):
        return not any(
            y.dtype == np.float16 or (np.abs(np.diff(y, 2, 0)) > 1e-10 * (1 + np.abs(y[2:]))).any()
            for y in series
        )


def _slopes(evaluator, name, cotangents, rng):
    """Some elements, and bounds on the slope at each. They differ only at a kink."""
    x = evaluator.feeds[name]
    finite = np.flatnonzero(np.isfinite(x))
    places = np.sort(rng.permutation(finite)[:SAMPLED])

    def objective(place, step):
        moved = x.copy()
        moved.flat[place] += step
        outputs = evaluator.run(evaluator.feeds | {name: moved})
        # A Range may gain an element at its end.
        outputs = {k: outputs[k][: len(c)] if c.ndim else outputs[k] for k, c in cotangents.items()}
        if any(outputs[key].shape != c.shape for key, c in cotangents.items()):
            return np.nan
        with np.errstate(invalid="ignore"):
            changes = {k: outputs[k].astype(np.float64) - centre[k] for k in cotangents}
            return sum(np.sum(changes[k] * c, where=c != 0) for k, c in cotangents.items())

    centre = evaluator.run(evaluator.feeds)
    steps = evaluator.step * np.maximum(1, np.abs(x.ravel()[places]) / 100)

    def sides(share):
        pairs = list(zip(places, steps * share, strict=True))
        return (np.array([objective(p, s * h) / (s * h) for p, h in pairs]) for s in (1, -1))

    right, left = sides(1)
    smooth = np.abs(right - left) <= evaluator.step * 1e3 * (1 + np.abs(right + left)) / 2
    middle, known = (right + left) / 2, np.isfinite(right + left)
    if evaluator.step > 1e-4:
        # So long a step can hide a kink or a jump, which shows as another slope over half of it.
        change = np.abs(sum(sides(0.5)) / 2 - middle)
        smooth = np.abs(right - left) <= 0.1 * np.abs(middle)
        smooth &= change <= evaluator.error * np.abs(middle)
        known &= change <= 0.5 * np.abs(middle) + 1
    else:
        # Where the output jumps, there is no slope to compare with.
        size = max(np.abs(centre[k]).max(initial=1, where=c != 0) for k, c in cotangents.items())
        known &= (np.abs(right) + np.abs(left)) * steps < max(0.01, 1e-5 * size)
    low = np.where(smooth, middle, np.minimum(left, right))
    high = np.where(smooth, middle, np.maximum(left, right))
    return places[known], low[known], high[known]


def _cast(feeds, wrt, dtype):
    return feeds | {name: feeds[name].astype(dtype) for name in wrt}


def _declared(model, feeds, wrt, shapes="static", constants=False):
    """A copy of the model whose inputs are declared to suit the feeds, and the feeds it takes."""
    variant = copy.deepcopy(model)
    graph, fed = variant.graph, {}
    del graph.input[:], graph.value_info[:]
    for output in graph.output:
        output.ClearField("type")
    for i, value in enumerate(v for v in model.graph.input if v.name in feeds):
        name, x = value.name, feeds[value.name]
        if not isinstance(x, np.ndarray):
            graph.input.append(value)
        elif constants and name not in wrt:
            graph.initializer.append(numpy_helper.from_array(x, name))
            continue
        else:
            symbols = [f"n{i}_{axis}" for axis in range(x.ndim)]
            shape = {"static": x.shape, "dynamic": symbols, "unknown": None}[shapes]
            kind = helper.np_dtype_to_tensor_dtype(x.dtype)
            graph.input.append(helper.make_tensor_value_info(name, kind, shape))
        fed[name] = x
    variant.ir_version = max(variant.ir_version, 4)
    return variant, fed


def _runtime(model):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    content, names = model.SerializeToString(), [output.name for output in model.graph.output]

    def opened():
        providers = ["CPUExecutionProvider"]
        return onnxruntime.InferenceSession(content, options, providers, enable_fallback=False)

    # A seeded Dropout draws the same mask only on the first run of each session.
    if not any(node.op_type == "Dropout" for node in model.graph.node):
        opened = functools.cache(opened)
    return lambda feeds: dict(zip(names, opened().run(names, feeds), strict=True))


def _reference(model):
    evaluator = ReferenceEvaluator(model)

    def run(feeds):
        with warnings.catch_warnings(action="ignore"):
            results = evaluator.run(None, feeds)
        return {
            name: y if isinstance(y, list) else np.array(y)
            for name, y in zip(evaluator.output_names, results, strict=False)
        }

    return run


_EXACT = {"runtime, float64": _runtime, "reference, float64": _reference}
_NARROW = (onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16)
