"""Expressions as results, objectives, patches and reductions, against NumPy."""

import pickle

import numpy as np
import onnx
import onnxruntime
import pytest
from numpy.testing import assert_allclose

import graphtap as gt
from harness.onnx_models import parse, randn
from tests.runs.helpers import batches, log_softmax, stop_at

X, A, B = randn(5, 3, 4), randn(4, 4, seed=1), randn(4, 6, seed=2)
PRE = X @ A
H = np.tanh(PRE)
LOGITS = H.mean(1) @ B


def network(size="batch", opset=13):
    return parse(
        f"""g (float[{size},3,4] x) => (float[{size},6] logits) {{
            ["/block/fc/MatMul"] pre = MatMul(x, a)
            ["/block/act/Tanh"] "/block/out:0" = Tanh(pre)
            ["/pool/ReduceMean"] pooled = ReduceMean <axes = [1], keepdims = 0> ("/block/out:0")
            ["/head/MatMul"] logits = MatMul(pooled, b) }}""",
        opset,
        {"a": A, "b": B},
    )


def at_h(seed):
    """The gradient at the block's output, for a gradient at the logits."""
    return np.repeat((np.broadcast_to(seed, LOGITS.shape) @ B.T)[:, None], 3, 1) / 3


MARGIN = at_h(np.eye(6)[3] - np.eye(6)[5])


@pytest.fixture(scope="module")
def model():
    return gt.load(network())


def close(found, expected):
    assert found.shape == np.shape(expected)
    assert_allclose(found, expected, atol=1e-5)


def test_an_expression_knows_its_shape_and_prints_as_its_formula(model):
    h, logits = model["block"], model["logits"]
    assert (h.shape, h.dtype, h.ndim) == (("batch", 3, 4), np.float32, 3)
    assert model["b"].shape == (4, 6)
    assert h.reshape(h.shape[0], -1).shape == ("batch", 12)
    assert h.reshape(-1, 4).shape == ("3*batch", 4)
    assert str(logits[:, 3] - logits[:, 5]) == "logits[:, 3] - logits[:, 5]"
    assert (
        repr(np.maximum((h + 1) * -h, 0).sum(axis=1))
        == "maximum((block + 1) * -block, 0).sum(axis=1)"
    )
    assert str(model["/block/out:0"] ** 2) == "`/block/out:0` ** 2"
    with pytest.raises(gt.NotFoundError, match="Nearest: block"):
        model["blok"]
    with pytest.raises(gt.InputError, match="needs one tensor"):
        model["block*"]


def test_a_dict_names_the_results_and_the_outputs_of_the_saved_file(model):
    h, logits = model["block"], model["logits"]
    margin = logits[:, 3] - logits[:, 5]
    cam = np.maximum((gt.grad(margin, h) * h).sum(axis=1), 0)
    wanted = {
        "cam": cam,
        "margin": margin,
        "h": h,
        "again": margin,
        "pre": "pre * 2",
        "logits": -logits,
    }
    expected = {
        "cam": np.maximum((MARGIN * H).sum(1), 0),
        "margin": LOGITS[:, 3] - LOGITS[:, 5],
        "h": H,
        "again": LOGITS[:, 3] - LOGITS[:, 5],
        "pre": PRE * 2,
        "logits": -LOGITS,
    }
    tap = model.tap(wanted)
    result = tap(X)
    tap.save("tap.onnx")
    onnx.checker.check_model("tap.onnx", full_check=True)
    session = onnxruntime.InferenceSession("tap.onnx")
    assert [output.name for output in session.get_outputs()] == [*expected, "model:logits"]
    assert list(result.values) == list(expected)
    for name, saved in zip(expected, session.run(list(expected), {"x": X}), strict=True):
        close(result.values[name], expected[name])
        close(saved, expected[name])
    close(result.outputs["logits"], LOGITS)
    # A result that took a tensor's name is not that layer's output.
    assert result.forward_output.keys() == ["block", "block.act"]
    close(result.forward_output["block"].get_value(), H)


def test_a_list_takes_patterns_layers_tensors_and_formulas(model):
    select = [
        "pooled",
        model.layers["block.fc"],
        model.tensors["x"],
        model["logits"],
        model["pre"] + 1,
    ]
    assert list(model.tap(select)(X).values) == ["x", "pre", "pooled", "logits", "pre + 1"]
    assert list(model.tap(model.outputs)(X).values) == ["logits"]
    assert list(model.tap(model.layers.values())(X).values) == list(
        model.tap(list(model.layers))(X).values
    )
    # The keys of a mapping that holds no expressions are patterns.
    assert list(model.tap({"pre": "features", "pooled": 3})(X).values) == ["pre", "pooled"]


@pytest.mark.parametrize(
    "grad",
    [
        lambda m: m["logits"][:, 3] - m["logits"][:, 5],
        lambda m: (m["logits"] * np.float32([0, 0, 0, 1, 0, -1])).sum(),
        lambda m: "logits[:, 3] - logits[:, 5]",
        lambda m: "(head[:, 3] - `logits`[:, 5]).sum()",
        lambda m: {m["logits"][:, [3, 5]]: np.float32([1, -1])},
    ],
)
def test_an_expression_is_an_objective(model, grad):
    result = model.tap({"h": model["block"]}, grad=grad(model), grad_parameters="head")(X)
    close(result.grads["h"], MARGIN)
    close(result.grads["b"], H.mean(1).sum(0)[:, None] * (np.eye(6)[3] - np.eye(6)[5]))
    assert result.notes == []


def test_a_loss_reads_an_expression_and_true_means_the_first_output(model):
    labels = np.array([0, 1, 2, 0, 1])
    loss = model.tap([], grad=gt.CrossEntropy(model["logits"][:, :3] / 2))(X, labels=labels).loss
    close(loss, -log_softmax(LOGITS[:, :3] / 2)[range(5), labels])
    close(model.tap("block", grad=True)(X).grads["/block/out:0"], at_h(1))


def test_a_selected_part_of_the_objective_has_its_gradient(model):
    part = model["logits"][:, :2]
    close(model.tap({"part": part}, grad=(part**2).sum())(X).grads["part"], 2 * LOGITS[:, :2])


STEER = gt.placeholder("steer", (4,))


def test_a_patch_function_steers_and_passes_the_gradient_on(model):
    v = randn(4, seed=3)
    tap = model.tap(["pre", STEER], patch={"block": lambda h: 2 * h + STEER}, grad="logits")
    assert tap.inputs == ("x", "steer")
    result = tap({"x": X, "steer": v})
    close(result.outputs["logits"], (2 * H + v).mean(1) @ B)
    close(result.grads["pre"], 2 * at_h(1) * (1 - H**2))
    close(result.grads["steer"], at_h(1).sum((0, 1)))
    with pytest.raises(gt.InputError, match="no value was given for 'steer'"):
        tap({"x": X})
    tap.save("tap.onnx")
    (saved,) = onnxruntime.InferenceSession("tap.onnx").run(["logits"], {"x": X, "steer": v})
    close(saved, result.outputs["logits"])


@pytest.mark.parametrize(
    ("patch", "expected"),
    [
        (lambda m: {"x": lambda x: x[:, ::-1] * 2}, np.tanh(2 * PRE).mean(1) @ B),
        (lambda m: {"a": lambda a: a.T}, np.tanh(X @ A.T).mean(1) @ B),
        (lambda m: {"block": m["pre"]}, PRE.mean(1) @ B),
        (lambda m: {m["block"]: "block * (x > 0)"}, (H * (X > 0)).mean(1) @ B),
        (lambda m: {"block": lambda h: h.mean((0, 1))}, np.tile(H.mean((0, 1)) @ B, (5, 1))),
        (lambda m: {"block": lambda h: h + np.ones(4)}, (H + 1).mean(1) @ B),
        (lambda m: {"block": lambda h: 0}, 0 * LOGITS),
        (
            lambda m: {"block": "block + pre", "pre": np.float32(1)},
            0 * LOGITS + (np.tanh(1) + 1) * B.sum(0),
        ),
        (lambda m: {"logits": lambda y: y.softmax()}, np.exp(log_softmax(LOGITS))),
    ],
)
def test_patches(model, patch, expected):
    close(model.tap([], patch=patch(model))(X).outputs["logits"], expected)


def test_an_expression_and_its_gradient_see_the_patched_model(model):
    h, pre = model["block"], model["pre"]
    wanted = {"h": h * 1, "g": gt.grad(model["logits"], pre)}
    values = model.tap(wanted, patch={"block": lambda h: 3 * h})(X).values
    close(values["h"], 3 * H)
    close(values["g"], 3 * at_h(1) * (1 - H**2))
    close(model.tap(wanted, patch={"block": H})(X).values["g"], 0 * H)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            lambda m: {"patch": {"pre": m["block"]}},
            "reads a tensor that is computed from that patch",
        ),
        (lambda m: {"patch": {"block": lambda h: h[..., :2]}}, r"has shape \[batch, 3, 2\]"),
        (lambda m: {"patch": {"block": lambda h: None}}, "returned None"),
        (lambda m: {"select": "block", "reduce": lambda h: 1}, "not an expression"),
        (lambda m: {"select": "block", "reduce": {"pre": "mean"}}, "among what is selected"),
        (lambda m: {"select": "block", "reduce": {"block": "median"}}, "no reduction 'median'"),
        (lambda m: {"select": ["pre", {"pre": m["x"] + 1}]}, "names a result and a selected"),
        (lambda m: {"select": {"z": m["x"] + gt.placeholder("pre", ())}}, "has a tensor's name"),
        (lambda m: {"select": [STEER, m["x"] + gt.placeholder("steer", ())]}, "two placeholders"),
        (lambda m: {"select": {"z": gt.load(network(opset=14))["x"] - m["x"]}}, "another model"),
        (lambda m: {"select": {"z": gt.load(network(opset=14))["x"]}}, "another model"),
        (lambda m: {"grad": m["logits"].argmax()}, "not floating-point"),
        (lambda m: {"grad": "logits[:, 3] - logit[:, 5]"}, "matches 'logit'"),
    ],
)
def test_a_request_that_cannot_work_is_refused(model, options, message):
    with pytest.raises(gt.GraphtapError, match=message):
        model.tap(**options(model))


def test_an_expression_serves_another_copy_of_its_model(model):
    doubled = model["logits"] * 2
    close(gt.extract(network(), X, {"z": doubled}).values["z"], 2 * LOGITS)
    for _ in range(2000):
        doubled = doubled + 0
    close(model.tap({"z": pickle.loads(pickle.dumps(doubled))})(X).values["z"], 2 * LOGITS)


def test_a_function_reduces_values_and_gradients(model):
    result = model.tap(
        "block*", reduce=lambda t: np.abs(t).max(axis=1), grad="logits[:, 3] - logits[:, 5]"
    )(X)
    close(result.values["pre"], np.abs(PRE).max(1))
    close(result.grads["pre"], np.abs(MARGIN * (1 - H**2)).max(1))
    close(result.backward_output["block"].get_value(), np.abs(MARGIN).max(1))


def test_reductions_differ_by_pattern_and_the_most_specific_wins(model):
    reduce = {
        "pre": None,
        "block*": "max",
        "*": "mean",
        "twice": lambda t: t[:, 0] * model["pooled"],
    }
    values = model.tap(["x", "block*", {"twice": 2 * model["x"]}], reduce=reduce)(X).values
    close(values["x"], X.mean(1))
    close(values["pre"], PRE)
    close(values["/block/out:0"], H.max(1))
    close(values["twice"], 2 * X[:, 0] * H.mean(1))


def test_functions_reach_the_tensors_in_a_loop():
    model = parse(
        """g (float[2,3] x) => (float[2,3] y) {
            y = Loop(count, go, x) <body =
              b (int64 i, bool c, float[2,3] s) => (bool d, float[2,3] t) {
                d = Identity(c)  t = Add(s, s) }> }""",
        weights={"count": np.array(2), "go": np.array(True)},
    )
    x = randn(2, 3)
    tap = gt.load(model).tap("t", patch={"t": lambda t: t * 3}, reduce=lambda t: t.sum(1), grad="y")
    result = tap(x)
    close(result.values["t"], [6 * x.sum(1), 36 * x.sum(1)])
    close(result.grads["t"], [[18, 18], [3, 3]])


@pytest.mark.parametrize("size", ["batch", 1, 2])
def test_expressions_over_a_data_set_and_a_fixed_batch(size):
    model, v = gt.load(network(size)), randn(4, seed=3)
    logits, h = model["logits"], model["block"]
    weight = gt.placeholder("weight", ("batch",))
    margin = (logits[:, 3] - logits[:, 5]) * weight
    select = {
        "margin": margin,
        "turned": h.transpose(1, 2, 0),
        "g": gt.grad(margin.sum(), h),
        "h": h,
    }
    tap = model.tap(
        select,
        grad=margin.sum(),
        patch={"x": lambda x: x + STEER},
        reduce={"h": lambda t: t[:, -1].T},
    )
    weights = np.arange(5, dtype="f")
    data = gt.dataset({"x": X - v, "weight": weights}, batch_size=3)
    run = tap.run(data, out="run", placeholders={"steer": v})
    close(run.values["margin"][:], (LOGITS[:, 3] - LOGITS[:, 5]) * weights)
    close(run.values["turned"][:], H)
    close(run.values["g"][:], MARGIN * weights[:, None, None])
    close(run.values["h"][:], H[:, -1])
    close(run.grads["h"][:], MARGIN[:, -1] * weights[:, None])


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize(
    "formula",
    [
        "block - block.mean(0)",
        "block - block.mean(0, keepdims=True)",
        "block[::-1]",
        "block[0]",
        "logits.softmax(0)",
        "logits.cumsum(0)",
        "pooled @ pooled.T",
        "logits.mean()",
        "concatenate([logits, logits])",
        "grad(logits, b)",
        "grad(logits.mean(), block)",
        "jacobian(logits, pooled)",
    ],
)
def test_an_expression_that_combines_samples_is_not_run_in_parts(size, formula):
    tap = gt.load(network(size)).tap({"z": formula})
    assert "z" in tap(X[:size]).values
    with pytest.raises(
        gt.InputError, match=f"`z` may combine the samples .* takes {size} at a time"
    ):
        batches(tap, gt.dataset(X[:4], batch_size=4))


def test_a_store_knows_its_expressions(model):
    def run(scale, steer=0, **options):
        tap = model.tap({"z": model["logits"] * scale}, patch={"block": lambda h: h + STEER})
        bound = {"steer": np.full(4, steer, "f")}
        return tap.run(gt.dataset(X, batch_size=2), out="run", placeholders=bound, **options)

    assert not run(np.float32([2]), callbacks=stop_at(0)).complete
    for other in ({"scale": np.float32([3])}, {"scale": np.float32([2]), "steer": 1}):
        with pytest.raises(gt.InputError, match="another plan"):
            run(**other)
    close(run(np.float32([2])).values["z"][:], 2 * LOGITS)


def test_expressions_and_functions_go_to_workers(model):
    pytest.importorskip("distributed")
    select = {"g": gt.grad(model["logits"][:, 3] - model["logits"][:, 5], model["block"])}
    tap = model.tap(["pre", select], patch={"x": lambda x: x + STEER}, reduce=lambda t: t.sum(1))
    data, bound = gt.dataset(X - 1, batch_size=2), {"steer": np.ones(4, "f")}
    run = tap.run(data, out="run", workers=1, placeholders=bound)
    close(run.values["g"][:], MARGIN.sum(1))
    close(run.values["pre"][:], PRE.sum(1))


def test_gradients_are_differentiated_again(model):
    pre, v = model["pre"], gt.placeholder("v", ("batch", 3, 4))
    g = gt.grad(model["logits"], pre)
    second = at_h(1) * -2 * H * (1 - H**2)
    tap = model.tap(["pre", {"hv": gt.grad(g * v, pre)}], grad=(g**2).sum())
    result = tap({"x": X, "v": X})
    close(result.values["hv"], second * X)
    close(result.grads["pre"], 2 * at_h(1) * (1 - H**2) * second)


def test_a_jacobian_has_the_axes_of_both(model):
    logits, pooled, pre = model["logits"], model["pooled"], model["pre"]
    jacobian, hessian = gt.jacobian(logits, pooled), gt.jacobian(gt.grad(logits, pre)[0, 0], pre)
    assert jacobian.shape == ("batch", 6, "batch", 4)
    values = model.tap({"j": jacobian, "h": hessian[:, 0, 0]})(X).values
    close(values["j"], np.einsum("nm,ck->nkmc", np.eye(5), B))
    close(values["h"], np.diag((at_h(1) * -2 * H * (1 - H**2))[0, 0]))
