"""Gradient cases for a device, and their comparison with the CPU. It imports no framework."""

import collections
import copy
import functools
import warnings
from dataclasses import dataclass, field

import numpy as np
import onnx
from onnx.backend.test.loader import load_model_tests

import graphtap as gt
from graphtap.engines.onnxruntime.providers import CPU
from graphtap.support.notes import NoteKind, of_kind
from harness.finite_differences import NEWEST_OPSET, _declared, is_float
from harness.node_cases import BODIES, Case, as_case
from harness.onnx_models import parse, randn

# The options of `gt.load` for each device.
DEVICES = {
    "webgpu": {"device": "webgpu"},
    "openvino": {"provider": "openvino"},
    "cuda": {"device": "cuda"},
}
RIGHT, WITH_CPU = "Right on the device", "Right, with nodes on the CPU"
WRONG, FAILED, NO_REFERENCE = "Wrong", "An error", "The CPU does not run it"
# As a share of a tensor's largest element, or of `SMALL` if that is less.
TOLERANCE, SMALL = 1e-3, 1e-2
# Cases are held to this opset where they can be, since providers have few kernels for newer ones.
OPSET = 21
# For a sequence of length 0, the CPU kernel of onnxruntime 1.24 leaves its result unwritten.
_NO_TRUE_REFERENCE = {"test_reversesequence_batch"}

_ARCHITECTURES = {
    "u_net": (
        """g (float[N,2,8,8] x) => (float[N,2,8,8] y) {
        a = Conv <pads=[1,1,1,1]> (x, w1, b1)  skip = Relu (a)
        p = MaxPool <kernel_shape=[2,2], strides=[2,2]> (skip)
        c = Conv <pads=[1,1,1,1]> (p, w2)  inner = Relu (c)
        q = MaxPool <kernel_shape=[2,2], strides=[2,2]> (inner)
        scales = Constant <value_floats=[1.0,1.0,2.0,2.0]> ()
        r = Resize <mode="linear"> (q, , scales)  j = Concat <axis=1> (r, inner)
        up = ConvTranspose <strides=[2,2]> (j, w3, b3)  k = Concat <axis=1> (up, skip)
        y = Conv <pads=[1,1,1,1]> (k, w4) }""",
        {"x": (2, 2, 8, 8)},
        {"w1": (4, 2, 3, 3), "b1": (4,), "w2": (8, 4, 3, 3), "w3": (16, 4, 2, 2), "b3": (4,)}
        | {"w4": (2, 8, 3, 3)},
    ),
    "plain_u_net": (
        """g (float[N,2,8,8] x) => (float[N,2,8,8] y) {
        a = Conv <pads=[1,1,1,1]> (x, w1)  skip = Relu (a)
        p = MaxPool <kernel_shape=[2,2], strides=[2,2]> (skip)
        c = Conv <pads=[1,1,1,1]> (p, w2)  inner = Relu (c)
        up = ConvTranspose <strides=[2,2]> (inner, w3, b3)  k = Concat <axis=1> (up, skip)
        y = Conv <pads=[1,1,1,1]> (k, w4) }""",
        {"x": (2, 2, 8, 8)},
        {"w1": (4, 2, 3, 3), "w2": (8, 4, 3, 3), "w3": (8, 4, 2, 2), "b3": (4,)}
        | {"w4": (2, 8, 3, 3)},
    ),
    "volumes": (
        """g (float[N,2,6,6,6] x) => (float[N,3,1,1,1] y) {
        a = Conv <pads=[1,1,1,1,1,1]> (x, w1, b1)  h = Relu (a)
        p = MaxPool <kernel_shape=[2,2,2], strides=[2,2,2]> (h)
        c = Conv <strides=[2,2,2], pads=[1,1,1,1,1,1]> (p, w2)  y = GlobalAveragePool (c) }""",
        {"x": (2, 2, 6, 6, 6)},
        {"w1": (4, 2, 3, 3, 3), "b1": (4,), "w2": (3, 4, 3, 3, 3)},
    ),
    "strided_cnn": (
        """g (float[N,3,16,16] x) => (float[N,5] y) {
        a = Conv <strides=[2,2], pads=[2,2,2,2]> (x, w1, b1)  h = Relu (a)
        p = MaxPool <kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]> (h)
        d = Conv <group=8, strides=[2,2], pads=[1,1,1,1]> (p, w2)  s = Conv <strides=[2,2]> (p, w3)
        sum = Add (d, s)  r = Relu (sum)  m = GlobalAveragePool (r)  f = Flatten (m)
        y = Gemm <transB=1> (f, w4, b4) }""",
        {"x": (2, 3, 16, 16)},
        {"w1": (8, 3, 5, 5), "b1": (8,), "w2": (8, 1, 3, 3), "w3": (8, 8, 1, 1), "w4": (5, 8)}
        | {"b4": (5,)},
    ),
    "transformer": (
        """g (float[N,T,8] x) => (float[N,T,8] y) {
        split = Constant <value_ints=[0,0,2,4]> ()  joined = Constant <value_ints=[0,0,8]> ()
        n = LayerNormalization (x, scale, shift)
        q0 = MatMul (n, wq)  q1 = Reshape (q0, split)  q = Transpose <perm=[0,2,1,3]> (q1)
        k0 = MatMul (n, wk)  k1 = Reshape (k0, split)  k = Transpose <perm=[0,2,3,1]> (k1)
        v0 = MatMul (n, wv)  v1 = Reshape (v0, split)  v = Transpose <perm=[0,2,1,3]> (v1)
        s = MatMul (q, k)  p = Softmax (s)  o0 = MatMul (p, v)
        o1 = Transpose <perm=[0,2,1,3]> (o0)  o = Reshape (o1, joined)  h = Add (x, o)
        u = MatMul (h, w1)  e = Gelu (u)  d = MatMul (e, w2)  y = Add (h, d) }""",
        {"x": (2, 5, 8)},
        dict.fromkeys(["wq", "wk", "wv"], (8, 8))
        | {"scale": (8,), "shift": (8,), "w1": (8, 16), "w2": (16, 8)},
    ),
    "recurrent": (
        """g (float[T,N,3] x) => (float[1,N,4] y) {
        all = LSTM <hidden_size=4> (x, w1, r1, b1)  axes = Constant <value_ints=[1]> ()
        h = Squeeze (all, axes)  steps, y = GRU <hidden_size=4> (h, w2, r2) }""",
        {"x": (3, 2, 3)},
        {"w1": (1, 16, 3), "r1": (1, 16, 4), "b1": (1, 32), "w2": (1, 12, 4), "r2": (1, 12, 4)},
    ),
    "warping": (
        """g (float[N,2,5,5] x) => (float[N,2,5,5] y) {
        f = Conv <pads=[1,1,1,1]> (x, w)  t = Tanh (f)  grid = Transpose <perm=[0,2,3,1]> (t)
        y = GridSample (x, grid) }""",
        {"x": (2, 2, 5, 5)},
        {"w": (2, 2, 3, 3)},
    ),
}
ARCHITECTURES = list(_ARCHITECTURES)


def architecture(name):
    """A small network with a free batch size. Its weights have gradients too."""
    text, inputs, shapes = _ARCHITECTURES[name]
    weights = {k: randn(*shape, seed=i + 1) / 3 for i, (k, shape) in enumerate(shapes.items())}
    feeds = {k: randn(*shape) for k, shape in inputs.items()}
    return Case(name, "", parse(text, 20, weights), feeds, list(feeds), {}, None)


def at_tested_opset(model):
    """A copy of the model, at `OPSET` or older if its operators exist there."""
    model = copy.deepcopy(model)
    opset = model.opset_import[0]
    exists = all(node.domain or onnx.defs.has(node.op_type, OPSET) for node in model.graph.node)
    opset.version = min(opset.version, OPSET if exists else NEWEST_OPSET)
    return model


@functools.cache
def rule_cases():
    """ONNX's node cases that have a float32 gradient, by name, with their settings as constants."""
    with warnings.catch_warnings(action="ignore"):
        cases = [as_case(loaded) for loaded in load_model_tests(kind="node")]
    found = {}
    for case in cases:
        if case.exempt or case.operator == BODIES or case.name in _NO_TRUE_REFERENCE:
            continue
        if all(case.feeds[name].dtype == np.float32 for name in case.wrt):
            case.model, case.feeds = _declared(case.model, case.feeds, case.wrt, constants=True)
            case.model = at_tested_opset(case.model)
            found[case.name.removeprefix("test_")] = case
    return found


def sample(count, cases=None):
    """At most `count` of each operator's cases, evenly spaced in the order of their names."""
    cases, names = cases or rule_cases(), collections.defaultdict(list)
    for name, case in sorted(cases.items()):
        names[case.operator].append(name)
    spaced = (own[i * len(own) // count] for own in names.values() for i in range(count))
    return {name: cases[name] for name in spaced}


@dataclass
class Verdict:
    outcome: str
    detail: str = ""
    # The operators that the provider ran.
    operators: set = field(default_factory=set)


def compare(case, device, select=None):
    """Hold a case's values and gradients to the CPU's. `device` has options of `gt.load`."""
    try:
        outputs = gt.extract(case.model, case.feeds, select=case.wrt).outputs
        seeds = {
            k: randn(*y.shape, seed=9, dtype=y.dtype) for k, y in outputs.items() if is_float(y)
        }
        request = {"select": select or case.wrt, "grad": seeds}
        request |= {} if case.operator else {"grad_parameters": "*"}
        expected = gt.load(case.model).tap(**request)(case.feeds)
    except gt.GraphtapError as error:
        return Verdict(NO_REFERENCE, str(error))
    try:
        tap = gt.load(case.model, check_device=False, **device).tap(**request)
        found = tap(case.feeds)
    except gt.GraphtapError as error:
        return Verdict(FAILED, str(error))
    ran = _operators_on_device(tap)
    wrong = [
        f"{section}[{name!r}]"
        for section in ("outputs", "values", "grads")
        for name, wanted in getattr(expected, section).items()
        if not _is_close(getattr(found, section)[name], wanted)
    ]
    if wrong:
        return Verdict(WRONG, ", ".join(wrong), ran)
    fallen = of_kind(found.notes, NoteKind.FALLBACK)
    return Verdict(WITH_CPU if fallen or not ran else RIGHT, " ".join(fallen), ran)


def _is_close(found, expected):
    if found.shape != expected.shape or not is_float(expected):
        return np.array_equal(found, expected)
    size = np.abs(expected[np.isfinite(expected)]).max(initial=SMALL)
    return np.allclose(found, expected, 0, TOLERANCE * size, equal_nan=True)


def _operators_on_device(tap):
    """The operators of the nodes that the provider itself was given, and not folded away."""
    assigned = tap.runner.program._assigned  # noqa: SLF001
    return {node.op_type for node, provider in assigned.items() if provider != CPU}
