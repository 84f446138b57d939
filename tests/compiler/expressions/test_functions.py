"""Each function of an expression, against the same Python code on NumPy's arrays."""

import numpy as np
import pytest

import graphtap as gt
from graphtap.compiler.expressions.functions.elementwise import UFUNCS
from harness.onnx_models import randn
from tests.compiler.expressions.evaluating import assert_as_numpy, evaluate, model_of

RANDOM = np.random.default_rng(0)
ARRAYS = {
    "x": randn(2, 3, 4),
    "y": randn(3, 4, seed=1),
    "w": randn(4, 5, seed=2),
    "v": randn(4, seed=3),
    "d": randn(2, 1, 4, seed=4, dtype=np.float64),
    "h": randn(3, 4, seed=5, dtype=np.float16),
    "i": RANDOM.integers(-3, 3, (2, 3, 4)),
    "j": RANDOM.integers(-3, 3, (2, 3)).astype(np.int32),
    "u": RANDOM.integers(0, 256, (3, 4)).astype(np.uint8),
    "m": RANDOM.random((2, 3, 4)) > 0.5,
    "s": np.float32([[0, -0.0, 1, -1], [np.inf, -np.inf, np.nan, 1e-9], [2.5, -2.5, 0.5, 30]]),
}
CASES = """
x + y; x - 1; 2 / x; x ** 2; abs(x) ** 0.5; 2 ** x; -x; +x; x // 0.3; x % -0.7; x @ w; v @ w; x @ v
x * np.float32(2); x + np.ones(4); x + [1, 2, 3, 4]; np.ones(4, 'f') - x; np.float64(2) * x; h * 2.5
x + d; h + y; h + u; i + 1; i * 0.5; i / 2; i // 2; i % -2; i // i; i % i; i ** 2; j * 3; u + 200
u - u.T.T * 2; m + m; m * 2; m * 1.5; i + x; j + u[0, 0]; x > 0; x <= y; i == 1; i != i.max()
u > 300
m & (x > 0); m | ~m; m ^ True; i & 3; ~i; i | j[..., None]; u > -1; h @ w.astype('float16')
i @ i.mT
np.where(m, x, 0); np.where(x > 0, 1, -1); np.where(m, x, d); np.where(m, m, False)
np.where(i, u, 2.5)
np.clip(x, -0.5, 0.5); x.clip(0, None); np.clip(i, -1, 1); np.clip(x, y, 1); np.clip(s, -1, 1)
u.clip(9, 99)
np.round(s); x.round(2); np.round(i * 17, -1); np.nan_to_num(s); np.nan_to_num(s, nan=1, posinf=2)
x.astype(np.int32); x.astype(bool); m.astype(float); np.zeros_like(x); np.ones_like(m)
np.full_like(i, 7)
x.sum(); x.sum(1); x.sum((0, -1), keepdims=True); m.sum(0); u.sum(dtype=np.int64); np.sum(h, axis=0)
x.sum(())
x.mean(); i.mean(1); np.mean(x, axis=(1, 2)); m.mean(); x.prod(1); j.prod(); x[:, :0].sum(1)
x[:, :0].mean(1)
x.var(0); x.std(); np.std(x, axis=-1, ddof=1, keepdims=True); i.var(); np.ptp(x, 1)
x.max(); x.min(axis=(0, 2)); np.amax(i, 1, keepdims=True); s.max(1); s.min(0); m.max(0); u.min()
x.argmax(); x.argmin(1); np.argmax(i, axis=-1, keepdims=True); s.argmax(1); s.argmin(); m.argmax(2)
x.argmax(keepdims=True); m.any(); m.all(1); np.any(x > 1, axis=(0, 1)); np.count_nonzero(i, axis=1)
x.cumsum(1); np.cumsum(m); np.diff(x); np.diff(i, 2, axis=1); np.diff(m); np.sort(x, 1); np.sort(s)
np.argsort(i, axis=1, kind='stable'); np.sort(x, axis=None); x.argsort()[..., ::-1][..., :2]
np.linalg.norm(x); np.linalg.norm(x, axis=1); np.linalg.norm(x, 1, 2, True)
np.linalg.norm(v, np.inf)
np.linalg.norm(v, 3); np.linalg.norm(i, 0, axis=0); np.linalg.norm(y, 'fro'); np.linalg.norm(y, 1)
np.linalg.norm(x, -np.inf, axis=(2, 0)); np.linalg.norm(x, axis=(1, 2)); np.linalg.norm(j)
x.reshape(6, 4); x.reshape((-1,)); x.reshape(x.shape[0], -1); np.reshape(x, (4, -1)); x.flatten()
x.reshape(*x.shape[:2], 2, -1); x.reshape(x.shape[0] * x.shape[1], -1); x.sum(1) / x.shape[1]
x / x.size
x / np.sqrt(x.shape[-1]).astype('f'); x * x.shape[0] ** -0.5; x[:, : x.shape[1] // 2]
x[x.shape[0] - 1]
x.T; x.transpose(1, 0, 2); x.transpose((0, 2, 1)); np.swapaxes(x, 0, -1)
np.moveaxis(x, [0, 1], [-1, 0])
d.squeeze(); d.squeeze(1); np.expand_dims(y, (0, -1)); np.broadcast_to(v, (3, 4))
np.broadcast_to(m, (2, 2, 3, 4))
np.flip(x); np.flip(x, 1); np.tile(v, (2, 2)); np.tile(m, 2); x.repeat(2, 1); np.repeat(j, 3)
np.tril(x); np.triu(y, 1)
np.concatenate([x, x], 1); np.concatenate([x, d], axis=1); np.concatenate([v, np.ones(2, 'f')])
np.concatenate([x, y], axis=None)
np.stack([y, y * 2], -1); np.stack([x.sum(), x.max()]); np.hstack([v, v]); np.vstack([v, y])
np.hstack([y, y])
x[0]; x[-1, 1]; x[:, 1, ::2]; x[..., -1]; x[None, :, None]; x[::-1]; x[:, -2:]; x[:, 5:]
x[:, -9::-1]; x[:, 2:0:-1]
x[:, -2::-1]; x[...]; x[()]; x[[1, 0, 1]]; x[:, [0, -1]]; x[0, :, [1, 2]]; x[:, 0, [1, 2]]
x[[0, 1], :, [1, 2]]
x[:, [[0], [2]], [1, 3]]; x[[0, 1], [1, 2], [2, 3]]; x[:, [1], ..., [2]]; x[:, [1], None, [2]]
x[:, []]; x[None, [1, 0]]
y[j]; x[np.arange(2), j[:, 0]]; x[0, j]; v[x.argmax(-1)]; x[m]; x[m[..., 0]]; x[:, y > 0]
x[:, np.array([True, False, True])]
x[m[:, 0, 0], 1]; x[:, j[0, 0]]; x[np.int64(1)]; x[:, j[0, 0] :]; x[:, j[0, 1] :: -1]; m[0, ::-1]
u[[0, 1], [2, 3]]
np.take(x, [0, 2], axis=1); x.take(j); np.take_along_axis(x, i, 2)
np.take_along_axis(x, x.argmax(1)[:, None], 1)
np.take_along_axis(x, i[:1, :, :2], -1); np.take_along_axis(d, i, 2)
np.take_along_axis(x, np.array([3, 0]), None)
np.einsum('bij,jk->bik', x, w); np.einsum('bij,bik', x, x); np.einsum('...j,j', x, v)
np.einsum('bIj->jI', x)
np.einsum('ii->i', y[:, :3]); np.einsum('ii', y[:, :3]); np.einsum('bij,bij->b', x, d)
np.einsum('i,j,ij->', y[:, 0], v, y)
np.einsum('ij,ij->', j, j); np.dot(x, w); np.dot(v, v); y.dot(x.mT); np.dot(x, np.float32(2))
np.outer(v, y)
np.tensordot(x, y); np.tensordot(x, w, ([2], [0])); np.tensordot(v, v, 0); np.matmul(x, w)
np.ones((2, 4), 'f') @ w
"""
FORMULAS = [text.strip() for line in CASES.strip().splitlines() for text in line.split(";")]
DYNAMIC = pytest.mark.parametrize("dynamic", [False, True], ids=["fixed", "dynamic"])
MODELS = {dynamic: model_of(ARRAYS, dynamic) for dynamic in (False, True)}


def check(formula, dynamic):
    model = MODELS[dynamic]
    with np.errstate(all="ignore"):
        expected = eval(formula, {"np": np, **ARRAYS})
    expression = eval(formula, {"np": np, **{name: model[name] for name in ARRAYS}})
    assert_as_numpy(evaluate(expression, model, ARRAYS), expected, expression)


@DYNAMIC
@pytest.mark.filterwarnings("ignore:Mean of empty slice")
@pytest.mark.parametrize("formula", FORMULAS)
def test_a_formula_gives_what_numpy_gives(formula, dynamic):
    check(formula, dynamic)


@pytest.mark.parametrize("name", sorted(UFUNCS - {"erf", "expit"}))
def test_a_ufunc_on_each_type_and_on_special_values(name):
    one = ["x", "d", "h", "s", "j", "m"]
    two = ["x, y", "d, x", "h, 2", "s, s[:, ::-1]", "i, j[..., None]", "m, m[::-1]", "-1.5, s"]
    checked = 0
    for operands in one if getattr(np, name).nin == 1 else two:
        formula = f"np.{name}({operands})"
        if name == "power" and operands.startswith("i"):
            formula = "np.power(i, abs(j[..., None]))"
        elif name == "reciprocal" and operands in "jm":
            # NumPy leaves the reciprocal of an integer zero undefined.
            continue
        try:
            with np.errstate(all="ignore"):
                eval(formula, {"np": np, **ARRAYS})
        except TypeError:
            with pytest.raises(gt.InputError, match="does not define"):
                eval(formula, {"np": np, **{n: MODELS[False][n] for n in ARRAYS}})
        else:
            check(formula, dynamic=False)
            checked += 1
    assert checked >= 2


def test_a_python_number_takes_the_type_of_a_bfloat16_tensor():
    x = MODELS[False]["x"].op("Cast", to=16)
    assert (x * 2.5 + 1).dtype.name == x.sum().dtype.name == "bfloat16"
    found = evaluate((x * 2.5).astype("float32"), MODELS[False], ARRAYS)
    np.testing.assert_allclose(found, ARRAYS["x"] * 2.5, rtol=1e-2)


@DYNAMIC
@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ("x.softmax()", "F.softmax(x, -1)"),
        ("(x * 100).log_softmax(1)", "F.log_softmax(x * 100, 1)"),
        ("x.cosine_similarity(y)", "F.cosine_similarity(x, y, -1)"),
        ("x.cosine_similarity(d * 0, axis=1)", "F.cosine_similarity(x, d * 0, 1)"),
        ("x.cosine_similarity(d, axis=1)", "F.cosine_similarity(x.double(), d, 1)"),
        ("x.resize(9)", "F.interpolate(x, 9, mode='linear')"),
        ("x.resize((7, 3))", "F.interpolate(x[None], (7, 3), mode='bilinear')[0]"),
        ("x[None].resize((7, 9), 'nearest')", "F.interpolate(x[None], (7, 9))"),
        ("y.resize((5, 9), 'cubic')", "F.interpolate(y[None, None], (5, 9), mode='bicubic')[0, 0]"),
        ("x.resize((3, 5, 2))", "F.interpolate(x[None, None], (3, 5, 2), mode='trilinear')[0, 0]"),
        ("y.resize(w.shape)", "F.interpolate(y[None, None], (4, 5), mode='bilinear')[0, 0]"),
        ("x.op('Gelu')", "F.gelu(x)"),
        ("x.op('LeakyRelu', alpha=0.3)", "F.leaky_relu(x, 0.3)"),
        ("x.op('Add', 1)", "x + 1"),
        ("x.op('Clip', None, 0)", "x.clamp(max=0)"),
        ("x.op('Pad', [0, 0, 1, 0, 0, 2], 5)", "F.pad(x, (1, 2), value=5)"),
        ("x.op('LayerNormalization', v, v)", "F.layer_norm(x, (4,), v, v)"),
        ("x.op('RMSNormalization', v)", "F.rms_norm(x, (4,), v, 1e-5)"),
        ("x.op('TopK', [2], outputs=2)[1]", "x.topk(2).indices"),
        ("special.erf(x) + special.expit(x)", "x.erf() + x.sigmoid()"),
    ],
)
def test_what_numpy_lacks_is_as_in_pytorch(ours, theirs, dynamic):
    torch, special = pytest.importorskip("torch"), pytest.importorskip("scipy.special")
    model = MODELS[dynamic]
    tensors = {name: torch.from_numpy(array) for name, array in ARRAYS.items()}
    expected = eval(theirs, {"F": torch.nn.functional, **tensors}).numpy()
    expression = eval(ours, {"special": special, **{name: model[name] for name in ARRAYS}})
    assert_as_numpy(evaluate(expression, model, ARRAYS), expected, expression)


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("x + w", r"in `x \+ w`: the shapes \[2, 3, 4\] and \[4, 5\] do not broadcast"),
        ("x @ y", "do not fit"),
        ("x.reshape(5, -1)", "cannot become"),
        ("x.reshape(2, 2)", "cannot become"),
        ("x.sum(3)", "axis 3 is out of range for 3 axes"),
        ("x.sum(dim=1)", "unexpected keyword argument 'dim'"),
        ("x[2]", "index 2 is out of range for axis 0"),
        ("x[:, [0, 3]]", "index 3 is out of range for axis 1"),
        ("x[0, 0, 0, 0]", "no 4 axes"),
        ("x[0.5]", "no index"),
        ("x[y]", "holds integers"),
        ("x[y > 0]", "does not fit"),
        ("x[[0, 1], [0, 1, 2]]", "do not broadcast"),
        ("x[::0]", "step"),
        ("x.squeeze(0)", "does not have size 1"),
        ("x.transpose(0, 1)", "all 3 axes"),
        ("np.concatenate([y, w])", "do not match"),
        ("np.stack([y, w])", "do not match"),
        ("np.where(m, y, w)", "do not broadcast"),
        ("np.einsum('ij,jk->ik', y, y)", "'j' has the sizes"),
        ("np.einsum('ij->k', y)", "does not follow"),
        ("np.einsum('ij', x)", "does not fit"),
        ("np.take_along_axis(x, j, 1)", "3 axes"),
        ("np.linalg.norm(y, 2)", "singular values"),
        ("np.linalg.svd(y)", "do not support np.linalg.svd"),
        ("np.median(x)", "do not support np.median"),
        ("np.resize(x, 3)", "do not support np.resize"),
        ("np.add.reduce(x)", "do not support np.add.reduce"),
        ("np.gcd(i, 2)", "do not support np.gcd"),
        ("np.exp(x, out=np.ones(1))", "takes no `out`"),
        ("x + 'a'", "not a real number"),
        ("x + None", "not a real number"),
        ("u + 300", "out of range for uint8"),
        ("i ** -1", "negative"),
        ("m - m", "does not define"),
        ("1 if x > 0 else 0", "has no value before a run"),
        ("(x > 0) and (x < 1)", "has no value"),
        ("0 < x < 1", "has no value"),
        ("float(x.sum())", "has no value"),
        ("np.asarray(x)", "has no value"),
        ("x.op('Relux')", "no operator 'Relux'. Nearest: Relu"),
        ("x.op('Relu', alpha=1)", "no attribute 'alpha'"),
        ("x.op('MatMul', y)", "Incompatible dimensions"),
        ("x.op('Add', i)", "type"),
        ("x.resize((2, 2), 'area')", "no mode 'area'"),
        ("gt.grad(x.argmax(), x)", "int64 has no gradient"),
        ("gt.grad(x.sum(), x[0])", "not computed from"),
    ],
)
def test_a_mistake_is_an_error_at_its_line(formula, message):
    with pytest.raises(gt.GraphtapError, match=message):
        eval(formula, {"np": np, "gt": gt, **{name: MODELS[False][name] for name in ARRAYS}})


@pytest.mark.parametrize("formula", ["x.reshape(x.shape[0], x.shape[1], x.shape[2], 2)", "len(x)"])
def test_dynamic_sizes_that_cannot_fit_are_errors_too(formula):
    with pytest.raises(gt.InputError):
        eval(formula, {"x": MODELS[True]["x"]})
