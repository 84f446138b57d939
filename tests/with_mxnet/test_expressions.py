"""Expressions on MXNet models: both engines give the same, and what NumPy and MXNet give."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose

import graphtap as gt
from harness.mxnet_networks import assert_agree
from harness.mxnet_reference import ENGINES, bind, infer, mx
from harness.onnx_models import randn, run_plain
from tests.with_mxnet.test_engines import LABELS, NET, WEIGHTS, X

STEER, V = gt.placeholder("steer", (4, 1, 1)), randn(4, 1, 1, seed=2)
ROWS = gt.placeholder("rows", ("batch", 5))


def margin(m):
    return m["fc"][:, 3] - m["fc"][:, 1] ** 2


def cam(m):
    return np.maximum((gt.grad(margin(m), m["sum"]) * m["sum"]).sum(axis=1), 0)


def gram(x):
    return np.einsum("nchw,ndhw->ncd", x, x) / 64


EVERYTHING = {"grad": "fc", "grad_parameters": "*"}
TAPS = {
    "named": lambda m: {"select": {"a": margin(m), "b": "relu1", "c": "fc_output * 2"}},
    "objective": lambda m: {"grad": margin(m), "grad_parameters": "*"},
    "objective as text": lambda m: {"grad": "fc[:, 3] - fc[:, 1] * p[:, 0]"},
    "several layers": lambda m: {"grad": (gram(m["relu1"]) ** 2).sum() + gram(m["bn2"]).sum()},
    "selected part": lambda m: {"select": [margin(m), "conv1"], "grad": np.tanh(margin(m))},
    "unrelated part": lambda m: {"select": [m["bn1"].mean(), "conv1"], "grad": "fc"},
    "loss": lambda m: {"grad": gt.CrossEntropy(m["fc"] / 2)},
    "loss of a softmax": lambda m: {"grad": gt.CrossEntropy(m["fc"].softmax())},
    "loss of a model's softmax": lambda m: {"grad": gt.CrossEntropy(m["p"].reshape(-1, 5))},
    "integers": lambda m: {"select": [m["fc"].argmax(axis=1), m["fc"] > 0], "grad": "fc"},
    "placeholder": lambda m: {"select": [ROWS, "data"], "grad": m["fc"] * ROWS},
    "placeholder alone": lambda m: {"select": [STEER * 2], "outputs": False},
    "weights": lambda m: {"select": {"n": np.linalg.norm(m["conv1_weight"])}, "outputs": False},
    "weight decay": lambda m: {
        "grad": margin(m).sum() + (m["conv2_weight"] ** 2).sum(),
        "grad_parameters": "conv*",
    },
    "reduce by function": lambda m: {
        "select": ["conv*", "sum"],
        "grad": "fc",
        "reduce": lambda t: np.abs(t).max(axis=(2, 3)),
    },
    "reduce by pattern": lambda m: {
        "select": ["conv*", "bn*", "pool", {"twice": m["sum"] * 2}],
        "grad": "fc",
        "reduce": {"conv*": "mean", "bn1": "last", "twice": lambda t: (t * m["relu1"]).sum(1)},
    },
    "patch": lambda m: {"patch": {"relu1": lambda h: h * np.tanh(h)}, **EVERYTHING},
    "steering": lambda m: {
        "select": [STEER, "*"],
        "patch": {"bn1": lambda h: h + STEER, "bn2": lambda h: h * STEER},
        "grad": margin(m).sum() + (STEER**2).sum(),
    },
    "patch from elsewhere": lambda m: {
        "patch": {"bn2": m["conv1"] * 3, "conv1": "conv1_output * 2", "fc": lambda y: y[:, ::-1]},
        **EVERYTHING,
    },
    "patch and array": lambda m: {
        "patch": {"data": lambda x: x**2, "relu1": gt.ZeroChannels([1]), "pool": np.sin},
        **EVERYTHING,
    },
    "patched weights": lambda m: {
        "patch": {"conv2_weight": lambda w: w * w, "bn2_moving_mean": lambda w: w + 1},
        **EVERYTHING,
    },
    "detached patch": lambda m: {"patch": {"sum": lambda h: h.detach() * 2}, **EVERYTHING},
    "needless patch": lambda m: {
        "select": "conv1",
        "outputs": False,
        "patch": {"sum": lambda h: h + STEER},
    },
    "gradient": lambda m: {"select": {"cam": cam(m)}},
    "gradient and objective": lambda m: {"select": [cam(m), "data"], "grad": "p[:, 0]"},
    "gradients": lambda m: {
        "select": [
            *gt.grad(margin(m), [m["data"], m["fc_weight"], m["p"]]),
            gt.grad(m["pool"], m["conv1"]),
            gt.grad(np.exp(margin(m)), margin(m)),
        ]
    },
    "gradient through a patch": lambda m: {
        "select": gt.grad(margin(m), [STEER, m["data"], m["bn2"]]),
        "patch": {"bn2": lambda h: np.tanh(h + STEER)},
    },
    "detached gradient": lambda m: {"grad": gt.grad(margin(m), m["pool"]).detach() * m["pool"]},
    "jacobian": lambda m: {"select": gt.jacobian(m["p"][:, :2], [m["pool"], m["conv1_bias"]])},
    "passes": lambda m: {
        "select": [cam(m), "*"],
        "patch": {"bn2": np.sin},
        "grad": margin(m),
        "max_memory": 30000,
    },
}


def run(engine, options, x=X, example=X):
    model = gt.load(NET, example, weights=WEIGHTS, engine=engine)
    given = options(model)
    tap = model.tap(**given)
    arrays = {"data": x, "steer": V, "rows": randn(len(x), 5, seed=3)}
    labels = LABELS[: len(x)] if isinstance(given.get("grad"), gt.CrossEntropy) else None
    return tap({name: arrays[name] for name in tap.inputs}, labels=labels), tap.inputs


@pytest.mark.parametrize("options", TAPS.values(), ids=TAPS)
def test_the_engines_give_the_same_result(options):
    (lowered, inputs), (real, real_inputs) = (run(engine, options) for engine in ENGINES)
    assert_agree(lowered, real)
    assert (lowered.notes, inputs) == (real.notes, real_inputs)


@pytest.mark.parametrize("engine", ENGINES)
def test_a_gradient_through_a_patch_is_that_of_the_edited_symbol(engine):
    def network(edit):
        x = mx.sym.FullyConnected(mx.sym.var("data"), num_hidden=4, name="a")
        return mx.sym.FullyConnected(mx.sym.tanh(edit(x)), num_hidden=2, name="b")

    weights = {"a_weight": randn(4, 3), "a_bias": randn(4), "b_weight": randn(2, 4)}
    weights["b_bias"] = randn(2)
    model = gt.load(network(lambda h: h), weights=weights, engine=engine)
    tap = model.tap(
        {"slope": gt.grad(model["b"] ** 2, model["data"])},
        patch={"a": lambda h: h * np.sin(h)},
        grad="b ** 2",
        grad_parameters="a",
    )
    for x in (randn(2, 3), randn(5, 3, seed=1)):
        edited = network(lambda h: h * mx.sym.sin(h)) ** 2
        executor = bind(edited, weights | {"data": x}, ["data", "a_weight"])
        executor.forward(is_train=True)
        executor.backward(mx.nd.ones((len(x), 2)))
        result, expected = tap(x), executor.grad_dict
        assert_allclose(result.values["slope"], expected["data"].asnumpy(), 1e-4, 1e-5)
        assert_allclose(result.grads["a_weight"], expected["a_weight"].asnumpy(), 1e-4, 1e-5)


@pytest.mark.parametrize("engine", ENGINES)
def test_expressions_follow_a_call_with_other_shapes(engine):
    model, other = gt.load(NET, X, weights=WEIGHTS, engine=engine), randn(1, 2, 4, 16)
    assert gt.load(model, other) is not model
    h = model["sum"]
    tap = model.tap(
        {"flat": h.reshape(h.shape[0], -1), "slope": gt.grad(h**2, h), "h": "sum", "y": "pool"},
        patch={"pool": lambda y: y + STEER},
        reduce={"h": lambda t: t.mean(axis=(2, 3))},
    )
    for x in (X, other, randn(2, 2, 16, 4)):
        expected = infer(NET.get_internals()["pool_output"].get_internals(), WEIGHTS | {"data": x})
        result, total = tap({"data": x, "steer": V}), expected["sum_output"]
        assert_allclose(result.values["flat"], total.reshape(len(x), -1), 1e-4, 1e-5)
        assert_allclose(result.values["slope"], 2 * total, 1e-4, 1e-5)
        assert_allclose(result.values["h"], total.mean((2, 3)), 1e-4, 1e-5)
        assert_allclose(result.values["y"], expected["pool_output"] + V, 1e-4, 1e-5)


@pytest.mark.parametrize("engine", ENGINES)
def test_a_placeholder_that_is_broadcast_over_the_batch_gets_its_own_shape(engine):
    model = gt.load(NET, X, weights=WEIGHTS, engine=engine)
    rows = gt.placeholder("rows", (None, 5))
    result = model.tap([rows, "fc"], grad=model["fc"] * rows)({"data": X, "rows": randn(1, 5)})
    assert_allclose(result.grads["rows"], result.values["fc"].sum(0, keepdims=True), 1e-5)


def test_expressions_run_around_what_cannot_be_lowered():
    x = mx.sym.gammaln(mx.sym.exp(mx.sym.var("data"), name="exp"), name="odd")
    net = mx.sym.FullyConnected(x, num_hidden=2, name="fc")
    weights = {"fc_weight": randn(2, 128), "fc_bias": randn(2)}
    doubled = mx.sym.FullyConnected(x * 2, num_hidden=2, name="fc") ** 2
    executor = bind(doubled, weights | {"data": X}, ["data"])
    executor.forward(is_train=True)
    executor.backward(mx.nd.ones((3, 2)))

    def tap(engine):
        model = gt.load(net, X, weights=weights, engine=engine)
        slope = gt.grad(model["fc"] ** 2, model["data"])
        return model.tap({"slope": slope}, patch={"odd": lambda h: h * 2})

    assert_allclose(tap("mxnet")(X).values["slope"], executor.grad_dict["data"].asnumpy(), 1e-4)
    with pytest.raises(gt.ModelError, match=r"gammaln.*--engine mxnet"):
        tap("onnxruntime")
    before = gt.extract(net, X, {"log": "log(exp_output)"}, weights=weights, outputs=False)
    assert_allclose(before.values["log"], X, 1e-4, 1e-5)


REFUSED = {
    "per_sample": lambda m: {"grad": "fc", "grad_parameters": "fc", "per_sample": True},
    "a gradient of a gradient": lambda m: {"grad": gt.grad(margin(m), m["data"]) ** 2},
    "of a gradient": lambda m: {"select": gt.grad(gt.grad(margin(m), m["sum"]) ** 2, m["bn1"])},
    "inside a `patch`": lambda m: {"patch": {"sum": lambda h: h + gt.grad(m["bn2"], m["relu1"])}},
    "`reduce` function": lambda m: {"select": "sum", "reduce": lambda t: gt.grad(t**2, t)},
    "another size": lambda m: {
        "select": gt.placeholder("steer", ("batch", 1, 1)) * 2 + m["fc"].sum()
    },
    "RandomNormalLike": lambda m: {
        "patch": {"sum": lambda h: h * h.op("RandomNormalLike")},
        "grad": "fc",
    },
}


@pytest.mark.parametrize("words", REFUSED)
def test_what_mxnet_cannot_compute_names_the_other_engine(words):
    with pytest.raises(gt.InputError, match=f"{words}.*needs the engine 'onnxruntime'"):
        run("mxnet", REFUSED[words])
    assert run("onnxruntime", REFUSED[words])[0].values


def test_expressions_are_saved_as_onnx_and_not_as_a_symbol(tmp_path):
    model = gt.load(NET, X, weights=WEIGHTS, engine="mxnet")
    tap = model.tap({"cam": cam(model)})
    tap.save(tmp_path / "cam.onnx")
    found = run_plain(tmp_path / "cam.onnx", {"data": X})
    assert_allclose(found["cam"], tap(X).values["cam"], 1e-3, 1e-5)
    with pytest.raises(gt.InputError, match="cannot hold this tap's expressions"):
        tap.save(tmp_path / "cam.json")


INTERNALS = NET.get_internals()
CONV, RELU = INTERNALS["conv1_output"], INTERNALS["relu1_output"]


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(
    ("select", "names"),
    [
        (CONV, ["conv1_output"]),
        (mx.sym.Group([RELU, CONV]), ["conv1_output", "relu1_output"]),
        ([CONV, "fc", RELU], ["conv1_output", "relu1_output", "fc_output"]),
        ({"first": CONV}, ["first"]),
        (INTERNALS["conv1_weight"], ["conv1_weight"]),
        (INTERNALS, [name for name in INTERNALS.list_outputs() if name != "p_label"]),
    ],
    ids=["one", "group", "list", "dict", "weight", "internals"],
)
def test_select_takes_live_symbols(engine, select, names):
    result = gt.extract(NET, X, select, weights=WEIGHTS, engine=engine)
    assert sorted(result.values) == sorted(names)
    expected = infer(CONV, WEIGHTS | {"data": X}) | WEIGHTS
    expected["first"] = expected["conv1_output"]
    for name in expected.keys() & set(names):
        assert_allclose(result.values[name], expected[name], 1e-4, 1e-5)


def test_a_symbol_names_a_tensor_in_an_objective_and_an_expression():
    model = gt.load(NET, X, weights=WEIGHTS)
    by_symbol = model.tap(CONV, grad=gt.TopClass(RELU))
    by_name = model.tap("conv1_output", grad=gt.TopClass("relu1"))
    assert_agree(by_symbol(X), by_name(X))
    assert_agree(model.tap(CONV, grad=RELU)(X), model.tap(CONV, grad=RELU.list_outputs()[0])(X))
    assert repr(model[CONV]) == "conv1_output"
    with pytest.raises(gt.GraphtapError, match="stranger_output"):
        model.tap(mx.sym.relu(CONV, name="stranger"))


def test_a_symbol_whose_name_is_repeated_is_refused():
    first = mx.sym.exp(mx.sym.var("data"), name="twin")
    second = mx.sym.sin(first, name="twin")
    with pytest.raises(gt.InputError, match="several tensors"):
        gt.extract(second, X, second)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("origin", ["live", "file", "refitted", "cut"])
def test_a_tap_can_be_pickled(engine, origin, tmp_path):
    model = gt.load(NET, X, weights=WEIGHTS, engine=engine)
    if origin in ("file", "refitted"):
        model.save(tmp_path / "net-symbol.json")
        model = gt.load(tmp_path / "net-symbol.json", X, engine=engine)
    x = X if origin != "refitted" else randn(2, 2, 4, 16)
    model = model.cut("fc") if origin == "cut" else gt.load(model, x)
    tap = model.tap({"cam": cam(model)}, patch={"bn1": np.sin}, grad="fc", grad_parameters="*")
    copy = pickle.loads(pickle.dumps(tap))
    assert copy.runner.runtime.engine == engine
    for given in (x, x.swapaxes(2, 3)):
        assert_agree(copy(given), tap(given))
    assert list(pickle.loads(pickle.dumps(model)).layers) == list(model.layers)
