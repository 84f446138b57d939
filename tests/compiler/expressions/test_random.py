"""Random expressions, held to NumPy for values, shapes and types, and to PyTorch for gradients.

GRAPHTAP_EXPRESSIONS sets how many seeds run.
"""

import functools
import math
import os
import re
import warnings
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import graphtap as gt
from harness.onnx_models import randn
from tests.autodiff.drawing import Draw
from tests.compiler.expressions.evaluating import model_of

COUNT = int(os.environ.get("GRAPHTAP_EXPRESSIONS", 150))
RANDOM = np.random.default_rng(0)
ARRAYS = {
    "x": randn(2, 3, 4),
    "y": randn(3, 4, seed=1),
    "w": randn(4, 3, seed=2),
    "v": randn(4, seed=3),
    "c": randn(3, 1, seed=4),
    "s": randn(seed=5),
    "d": randn(2, 1, 4, seed=6, dtype=np.float64),
    "h": randn(3, 4, seed=7, dtype=np.float16),
    "i": RANDOM.integers(-2, 2, (2, 3, 4)),
    "j": RANDOM.integers(-2, 2, 3).astype(np.int32),
    "u": RANDOM.integers(0, 9, (3, 4)).astype(np.uint8),
    "m": RANDOM.random((3, 4)) > 0.5,
}
VARIABLES = "xywvcsd"

# A, B and C are operands, N is a Python number, K and L are axes of A, R is the axes of a reduction
# with its keepdims, I is an index, and E the subscripts of an einsum. After `|` stands PyTorch's
# form, where that is not the same with `torch` for `np`. It runs only for float results.
UNARY = """negative abs square exp expm1 sin cos tan tanh sinh cosh arctan arcsinh exp2 sign floor
ceil trunc round deg2rad reciprocal sqrt log log2 log10 log1p arcsin arccos arctanh arccosh ravel
squeeze zeros_like nan_to_num isfinite logical_not"""
BINARY = "maximum minimum fmax fmin hypot arctan2 logaddexp copysign fmod logical_xor"
OPERATORS = "+ - * * / < >= =="
REDUCTIONS = "sum sum mean amax amin argmax any count_nonzero"
OTHERS = """A ** 2; A ** 3; abs(A) ** N; abs(A) ** B; 2 ** A; A // N | (A / N).floor()
A % B; A % N; N % A | (A * 0 + N) % A
np.cbrt(A) | A.sign() * A.abs() ** (1 / 3); np.where(C > 0, A, B); np.where(A > N, A, 0)
np.clip(A, -0.7, 0.6); np.clip(A, B, None); np.maximum(A, 0) | A.maximum(A * 0)
np.var(A, R) | torch.var(A, R, correction=0); np.std(A, R) | torch.std(A, R, correction=0)
np.prod(A, K); np.cumsum(A, K); np.diff(A, axis=K); np.ptp(A, K) | A.amax(K) - A.amin(K)
np.linalg.norm(A, axis=K); np.linalg.norm(A, 1, K); np.linalg.norm(A, 3, K); np.linalg.norm(A)
np.sort(A, K) | A.sort(dim=K, stable=True)[0]; np.argsort(A, K, kind='stable')
np.take_along_axis(A, np.argmax(A, K, keepdims=True), K) | A.max(K, True)[0]
np.take(A, j, K) | index(A, (slice(None),) * (K % A.ndim) + (j,)); A[A > 0]
A.reshape(A.shape[0], -1); A.reshape(-1, A.shape[-1]); A / A.shape[K]; A[: A.shape[0] - 1]
A.T | A.permute([*range(A.ndim)][::-1]); np.swapaxes(A, K, L); np.moveaxis(A, K, L)
np.expand_dims(A, K) | A.unsqueeze(K); np.flip(A, (K,)); np.tile(A, (2, 1))
np.repeat(A, 2, K) | A.repeat_interleave(2, K); np.broadcast_to(A, (2, *A.shape))
np.concatenate([A, B], K); np.concatenate([A, A * A], K); np.stack([A, B], K)
np.outer(A, B) | torch.outer(A.ravel(), B.ravel()); np.tensordot(A, B, 1)
A.astype('float32') | A; A.astype('float64') | A; (A * 3).astype('int32')
softmax(A, K) | A.softmax(K); log_softmax(A, K) | A.log_softmax(K)"""
FORMS = [
    *(f"np.{name}(A)" for name in UNARY.split()),
    *(f"np.tri{s}(A) | A * torch.tensor(np.tri{s}(np.ones(A.shape)))" for s in "ul"),
    *(f"np.{name}(A, B)" for name in BINARY.split()),
    *(f"{a} {op} {b}" for op in OPERATORS.split() for a, b in ("AB", "AB", "AN", "NA")),
    *(f"np.{name}(A, R)" for name in REDUCTIONS.split()),
    *["A[I] | index(A, np.s_[I])", "np.einsum(E, A, B)", "A @ B"] * 6,
    *re.split("[;\n]", OTHERS),
]


def log_softmax(a, axis):
    if not isinstance(a, np.ndarray | np.generic):
        return a.log_softmax(axis)
    wide = a.astype(np.float64)
    logs = wide - np.logaddexp.reduce(wide, axis, keepdims=True)
    return logs.astype(a.dtype if a.dtype.kind == "f" else np.float64)


def softmax(a, axis):
    return np.exp(log_softmax(a, axis)) if isinstance(a, np.ndarray) else a.softmax(axis)


def index(a, items):
    """NumPy's indexing of a PyTorch tensor."""
    items = items if isinstance(items, tuple) else (items,)
    plain = tuple(k.long().numpy() if torch.is_tensor(k) else k for k in items)
    return a.reshape(-1)[torch.tensor(np.arange(a.numel()).reshape(a.shape)[plain].copy())]


def computed(formula, values):
    names = {"np": np, "torch": torch, "index": index}
    return eval(formula, names | {"softmax": softmax, "log_softmax": log_softmax} | values)


@dataclass
class Step:
    name: str
    formula: str
    in_torch: str


def drawn_index(draw, shape):
    def item(size):
        ends = [draw.pick("", draw.int(-size - 1, size + 1)) for _ in range(2)]
        picks = [draw.int(-size, size - 1) for _ in range(2)]
        part = f"{ends[0]}:{ends[1]}:{draw.pick('', '', 2, -1, -2)}"
        return str(draw.pick(":", part, part, picks[0], picks, [picks[:1], picks[1:]], "j"))

    count = draw.int(0, len(shape))
    from_end = draw.pick(False, False, True)
    items = [item(size) for size in (shape[len(shape) - count :] if from_end else shape[:count])]
    items.insert(draw.int(0, count), draw.pick("", "", "None"))
    return ", ".join(filter(None, ["..." if from_end else "", *items])) or "..."


def drawn_subscripts(draw, *shapes):
    """Axes of one size often share a letter."""
    terms = ["".join(chr(97 + (2 * n + draw.pick(0, 0, 1)) % 26) for n in s) for s in shapes]
    kept = [c for c in draw.rng.permutation(sorted(set("".join(terms)))) if draw.int(0, 2)]
    return repr(f"{','.join(terms)}->{''.join(kept)}")


def drawn_step(draw, values, last, name):
    others = [k for k in values if values[k].dtype != np.float16 or draw.int(0, 3) == 0]
    a, b = (last, draw.pick(*others))
    form = draw.pick(*FORMS).strip()
    a, b = (b, a) if "B" in form and draw.int(0, 1) else (a, b)
    # NumPy lets a scalar have a mask, and in some functions an axis 0. Expressions never do.
    a = a if values[a].ndim or not re.search(r"\b[KR]\b|A\[", form) else "x"
    rank = max(values[a].ndim, 1)
    k, other = draw.ints(-rank, rank - 1, 2)
    axes = draw.pick(k, k, (k, other), tuple(range(rank)))
    holes = {"A": a, "B": b, "C": draw.pick(*others), "K": k, "L": other}
    holes["N"] = draw.pick(2, 3, "(-1)", 0.5, 1.5, "(-0.25)")
    holes["R"] = f"axis={axes}, keepdims={draw.pick(True, False)}"
    holes["I"] = drawn_index(draw, values[a].shape)
    holes["E"] = drawn_subscripts(draw, values[a].shape, values[b].shape)
    ours, _, theirs = form.partition(" | ")
    texts = ours, theirs or ours.replace("np.", "torch.")
    return Step(name, *(re.sub(r"\b[ABCEIKLNR]\b", lambda m: str(holes[m[0]]), t) for t in texts))


def is_usable(step, values):
    """Whether NumPy takes a step, and gives tame numbers that rounding before it cannot change."""
    rng = np.random.default_rng(0)

    def nudged(x):
        if x.dtype.kind != "f":
            return x
        noise = rng.uniform(-1, 1, x.shape) * (np.abs(x) + 0.1) * unit(x.dtype) / 20
        return np.asarray(np.where((x != 0) & (np.abs(x) < 1e-5), 0, x + noise), x.dtype)

    try:
        with warnings.catch_warnings(action="error"):
            y = np.asarray(computed(step.formula, values))
            near = [computed(step.formula, {k: nudged(x) for k, x in values.items()}) for _ in "ab"]
    except (ValueError, TypeError, IndexError, OverflowError, RuntimeWarning):
        return False
    # Expressions have no uint64, and NumPy's `** 2` alone makes int8 of booleans.
    if y.dtype in (np.uint64, np.int8):
        return False
    if not 0 < y.size < 300 or y.ndim > 5 or np.abs(y + 0.0).max() > 100:
        return False
    slack = max(unit(x.dtype) for name, x in values.items() if reads(step, name))
    slack = slack if y.dtype.kind == "f" else 0
    return all(z.shape == y.shape and np.allclose(z, y, slack, slack) for z in near)


def unit(dtype):
    """The error that a few steps may leave in a type."""
    return 3e-2 if dtype == np.float16 else 1e-4


def drawn_steps(seed):
    """Each step reads the one before it, and perhaps an input or an earlier step."""
    draw, values, steps = Draw(seed), dict(ARRAYS), []
    last, length = draw.pick(*VARIABLES, *ARRAYS), draw.int(2, 6)
    while len(steps) < length:
        step = drawn_step(draw, values, last, f"t{len(steps)}")
        if is_usable(step, values):
            last, values[step.name] = step.name, np.asarray(computed(step.formula, values))
            steps.append(step)
    return steps, values


def by_pytorch(steps, values, weights, shift=0.0):
    """The gradients of a weighted sum, then those of a weighted sum of them, in float64."""
    tensors = {name: torch.tensor(x.astype(np.float64)) for name, x in values.items()}
    leaves = [(tensors[name] + shift * weights[name]).requires_grad_() for name in VARIABLES]
    tensors |= zip(VARIABLES, leaves, strict=True)
    last = steps[-1].name
    for step in steps:
        if values[step.name].dtype.kind == "f":
            tensors[step.name] = computed(step.in_torch, tensors)
    # PyTorch gives some zeros another sign than NumPy, which copysign then shows.
    if not shift and not np.allclose(tensors[last].detach(), values[last], 1e-3, 1e-3):
        return [np.array(np.nan)] * 2 * len(VARIABLES)
    found, score = [], (tensors[last] * weights["result"]).sum()
    for _ in range(2):
        score = score + sum((x * x).sum() for x in leaves) * 0
        grads = torch.autograd.grad(score, leaves, create_graph=True)
        found += [grad.detach().numpy() for grad in grads]
        score = sum((g * weights[name]).sum() for name, g in zip(VARIABLES, grads, strict=True))
    return found


@functools.cache
def model(dynamic):
    return model_of(ARRAYS, dynamic)


def check(seed):
    """Returns whether gradients were compared too."""
    steps, values = drawn_steps(seed)
    loaded, last = model(dynamic=bool(seed % 2)), steps[-1].name
    built = {name: loaded[name] for name in ARRAYS}
    for step in steps:
        built[step.name] = computed(step.formula, built)
    wanted = {step.name: built[step.name] for step in steps}
    slack = max(unit(x.dtype) for x in map(values.get, wanted))
    slack = unit(np.float16) if any(reads(step, "h") for step in steps) else slack
    expected = {}
    if values[last].dtype.kind == "f" and slack < 1e-3:
        shapes = {name: ARRAYS[name].shape for name in VARIABLES} | {"result": values[last].shape}
        # Zeros show a guard that drops a second-order term.
        weights = {k: np.round(randn(*shape, seed=seed) * 2) for k, shape in shapes.items()}
        expected = smooth_gradients(steps, values, weights)
    if expected:
        variables = [built[name] for name in VARIABLES]
        first = gt.grad((built[last] * weights["result"]).sum(), variables)
        along = sum((g * weights[name]).sum() for name, g in zip(VARIABLES, first, strict=True))
        wanted |= zip(expected, [*first, *gt.grad(along, variables)], strict=True)
    found = loaded.tap(wanted, outputs=False)(ARRAYS).values
    for name in (step.name for step in steps):
        ours, theirs = found[name], values[name]
        assert (ours.dtype, built[name].dtype, ours.shape) == (*[theirs.dtype] * 2, theirs.shape)
        sizes = zip(built[name].shape, theirs.shape, strict=True)
        assert all(own == size for own, size in sizes if isinstance(own, int)), name
        allowed = slack * (1 + np.abs(theirs).max()) if theirs.dtype.kind == "f" else 0
        assert_allclose(ours, theirs, 0, allowed, err_msg=name)
    largest = max((np.abs(grad).max() for grad in expected.values()), default=0)
    for name, grad in expected.items():
        assert_allclose(found[name], grad, 0, 2e-4 * (1 + largest), err_msg=name)
    return bool(expected)


def reads(step, name):
    return name in compile(step.formula, "step", "eval").co_names


def smooth_gradients(steps, values, weights):
    """PyTorch's gradients by name, or none if it has none or they are at a kink or a pole."""
    given = {name: torch.tensor(np.float64(x)) for name, x in weights.items()}
    exact, *near = (by_pytorch(steps, values, given, shift) for shift in (0, 1e-6, -1e-6))
    largest = np.max([np.abs(grad).max() for grad in exact])
    pairs = (pair for other in near for pair in zip(exact, other, strict=True))
    if not math.isfinite(largest) or not all(np.allclose(*p, 0, 1e-4 * largest) for p in pairs):
        return {}
    names = [f"{order}_{name}" for order in ("first", "second") for name in VARIABLES]
    return dict(zip(names, exact, strict=True))


@pytest.mark.parametrize("start", range(0, COUNT, 50))
def test_random_expressions(start):
    differentiated = 0
    for seed in range(start, start + 50):
        try:
            differentiated += check(seed)
        except Exception as error:
            steps = (f"{step.name} = {step.formula}" for step in drawn_steps(seed)[0])
            error.add_note(f"seed {seed}: {'; '.join(steps)}")
            raise
    assert differentiated >= 15
