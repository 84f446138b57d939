"""Every option of a tap means the same on both engines."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from numpy.testing import assert_allclose, assert_array_equal

import graphtap as gt
from graphtap.cli import main
from graphtap.plan import REDUCTIONS
from harness.mxnet_networks import assert_agree, both_engines
from harness.mxnet_reference import ENGINES, bind, infer, mx, variables
from harness.onnx_models import randn, run_plain

NEURON = Path(__file__).parents[2] / "models" / "neuron-symbol.json"
X, LABELS = randn(3, 2, 8, 8, seed=5), np.array([1, 0, 4])


def residual(head=mx.sym.SoftmaxOutput):
    sym, window = mx.sym, {"kernel": (3, 3), "pad": (1, 1), "num_filter": 4}
    x = sym.BatchNorm(sym.Convolution(sym.var("data"), name="conv1", **window), name="bn1")
    x = sym.Activation(x, act_type="relu", name="relu1")
    y = sym.BatchNorm(sym.Convolution(x, name="conv2", **window), fix_gamma=False, name="bn2")
    x = sym.Pooling(sym.elemwise_add(x, y, name="sum"), kernel=(2, 2), stride=(2, 2), name="pool")
    return head(sym.FullyConnected(sym.Dropout(x, name="drop"), num_hidden=5, name="fc"), name="p")


NET = residual()
WEIGHTS = {
    name: array
    for name, array in variables(NET, {"data": X}).items()
    if name not in ("data", "p_label")
}
TAPS = {
    "values": {},
    "selection": {"select": ["conv*", "op:BatchNorm"], "grad": "fc"},
    "no outputs": {"select": "relu1", "outputs": False},
    "inner objective": {"grad": "relu1_output", "grad_parameters": "conv*"},
    "index": {"grad": "p_output[:, 2]", "grad_parameters": "*"},
    "cotangents": {"grad": {"p_output": randn(3, 5), "bn1_output": randn(3, 4, 8, 8)}},
    "entropy of a softmax": {"grad": gt.CrossEntropy(), "labels": LABELS, "grad_parameters": "*"},
    "entropy of logits": {"grad": gt.CrossEntropy("fc"), "labels": LABELS},
    "soft labels": {"grad": gt.CrossEntropy(), "labels": np.full((3, 5), 0.2)},
    "squares": {"grad": gt.MeanSquaredError("fc"), "labels": randn(3, 5)},
    "top class": {"grad": gt.TopClass()},
    **{kind: {"grad": "fc", "reduce": kind} for kind in REDUCTIONS},
    "channel axis": {"select": "conv*", "grad": "fc", "reduce": "mean", "channel_axis": -1},
    "whole patch": {"grad": "fc", "patch": {"bn2": randn(3, 4, 8, 8)}},
    "broadcast patch": {"grad": "fc", "patch": {"relu1": randn(4, 1, 1)}},
    "zeroed channels": {"grad": "fc", "patch": {"relu1": gt.ZeroChannels([0, -1])}},
    "patched input": {"grad": "fc", "patch": {"data": gt.ZeroChannels([1])}},
    "patched weight": {"grad": "fc", "patch": {"conv2_bias": 1.5}, "grad_parameters": "conv2*"},
    "patched statistics": {"grad": "fc", "patch": {"bn2_moving_mean": randn(4)}},
    "reduced patch": {"grad": "fc", "patch": {"conv2": 0.0}, "reduce": "norm"},
    "one weight": {"select": "conv1_weight", "grad": "fc"},
}


@pytest.mark.parametrize("options", TAPS.values(), ids=TAPS)
def test_the_engines_give_the_same_result(options):
    assert_agree(*both_engines(NET, X, WEIGHTS, **options))


@pytest.mark.parametrize("stop", ["BlockGrad", "round", "sign"])
def test_both_engines_note_where_a_gradient_stops(stop):
    x = mx.sym.var("data")
    net = mx.sym.elemwise_add(getattr(mx.sym, stop)(x, name="stop"), x, name="sum")
    first, second = both_engines(net, X, {}, grad="sum")
    assert first.notes == second.notes
    assert "The gradient stops at" in first.notes[0] and "'stop'" in first.notes[0]


@pytest.mark.parametrize("engine", ENGINES)
def test_cross_entropy_gives_the_gradients_that_mxnet_trains_with(engine):
    document = json.loads(NET.tojson())
    for node in document["nodes"]:
        calm = {"BatchNorm": {"use_global_stats": "True"}, "Dropout": {"p": "0"}}
        node["attrs"] = node.get("attrs", {}) | calm.get(node["op"], {})
    arrays = WEIGHTS | {"data": X, "p_label": LABELS.astype(np.float32)}
    names = [name for name in NET.list_arguments() if name not in ("p_label", "bn1_gamma")]
    copies = {name: array.copy() for name, array in arrays.items()}
    executor = bind(mx.sym.load_json(json.dumps(document)), copies, names)
    executor.forward(is_train=True)
    executor.backward()
    options = {"grad": gt.CrossEntropy(), "grad_parameters": "*", "engine": engine}
    result = gt.extract(NET, X, weights=WEIGHTS, labels=LABELS, **options)
    for name in names:
        assert_allclose(result.grads[name], executor.grad_dict[name].asnumpy(), 1e-3, 1e-5)


@pytest.mark.parametrize("multi_output", [False, True])
def test_cross_entropy_reaches_into_a_softmax_over_pixels(multi_output):
    x = mx.sym.Convolution(mx.sym.var("data"), kernel=(1, 1), num_filter=3, name="scores")
    net = (
        mx.sym.SoftmaxOutput(x, multi_output=True, name="p") if multi_output else x.softmax(axis=1)
    )
    weights = {"scores_weight": 30 * randn(3, 2, 1, 1), "scores_bias": randn(3)}
    labels = np.random.default_rng(0).integers(3, size=(3, 8, 8))
    results = both_engines(net, X, weights, grad=gt.CrossEntropy(), labels=labels)
    for result in results:
        (chances,) = result.outputs.values()
        expected = chances - np.moveaxis(np.eye(3)[labels], -1, 1)
        assert_allclose(result.grads["scores_output"], expected, atol=1e-5)


@pytest.mark.parametrize("engine", ENGINES)
def test_a_tap_serves_other_shapes_and_keeps_earlier_results(engine):
    net = NET.get_internals()["pool_output"]
    tap = gt.load(net, weights=WEIGHTS, engine=engine).tap(grad="pool")
    inputs = [X, randn(1, 2, 5, 11), X + 1]
    results = [tap(x) for x in inputs]
    for x, result in zip(inputs, results, strict=True):
        expected = infer(net, WEIGHTS | {"data": x})["pool_output"]
        assert_allclose(result.outputs["pool_output"], expected, 1e-4, 1e-5)
        assert_array_equal(result.values["data"], x)


def test_threads_can_share_a_tap():
    tap = gt.load(NET, X, weights=WEIGHTS, engine="mxnet").tap("data", grad="fc")
    inputs = [randn(1 + seed % 2, 2, 8, 8, seed=seed) for seed in range(6)]
    with ThreadPoolExecutor(3) as pool:
        found = list(pool.map(tap, inputs))
    for x, result in zip(inputs, found, strict=True):
        assert_array_equal(result.grads["data"], tap(x).grads["data"])


def test_a_data_set_runs_on_either_engine(tmp_path):
    data = gt.dataset(randn(5, 2, 8, 8), labels=[0, 1, 2, 3, 4], batch_size=2)
    lowered, real = (
        gt.load(NET, weights=WEIGHTS, engine=engine, shapes={"data": (1, 2, 8, 8)})
        .tap("sum", grad=gt.CrossEntropy(), reduce="mean")
        .run(data, out=tmp_path / engine)
        for engine in ENGINES
    )
    assert_allclose(real.grads["sum_output"][:], lowered.grads["sum_output"][:], 1e-3, 1e-6)


def test_the_rewritten_symbol_runs_without_graphtap(tmp_path):
    tap = gt.load(NET, X, weights=WEIGHTS, engine="mxnet").tap("relu1", grad="fc")
    tap.save(tmp_path / "tapped.json")
    assert mx.sym.load(str(tmp_path / "tapped.json")).list_outputs() == tap.symbol.list_outputs()
    taps = [name for name in tap.symbol.list_arguments() if name.startswith("tap:")]
    arrays = WEIGHTS | {"data": X} | dict.fromkeys(taps, np.zeros((3, 4, 8, 8), np.float32))
    executor = bind(tap.symbol, arrays, ["tap:relu1_output"])
    heads = dict(zip(tap.symbol.list_outputs(), executor.forward(is_train=True), strict=True))
    executor.backward([mx.nd.ones((3, 5))])
    result = tap(X)
    assert_array_equal(heads["value:relu1_output"].asnumpy(), result.values["relu1_output"])
    found = executor.grad_dict["tap:relu1_output"].asnumpy()
    assert_array_equal(found, result.grads["relu1_output"])


def test_a_tap_on_mxnet_can_be_saved_as_onnx(tmp_path):
    tap = gt.load(NET, X, weights=WEIGHTS, engine="mxnet").tap("relu1", grad="fc")
    tap.save(tmp_path / "tapped.onnx")
    found = run_plain(tmp_path / "tapped.onnx", {"data": X})
    assert_allclose(found["grad:relu1_output"], tap(X).grads["relu1_output"], 1e-3, 1e-6)


def test_mxnet_runs_what_cannot_be_lowered():
    x = mx.sym.gammaln(mx.sym.exp(mx.sym.var("data"), name="exp"), name="odd")
    net = mx.sym.FullyConnected(x, num_hidden=2, name="fc")
    weights = {"fc_weight": randn(2, 128), "fc_bias": randn(2)}
    for grad in (None, "fc"):
        with pytest.raises(gt.ModelError, match=r"gammaln.*--engine mxnet"):
            gt.extract(net, X, weights=weights, grad=grad)
    arrays = weights | {"data": X}
    executor = bind(net, arrays, ["data"])
    (expected,) = executor.forward(is_train=True)
    executor.backward(mx.nd.ones((3, 2)))
    result = gt.extract(net, X, weights=weights, grad="fc", engine="mxnet")
    assert_allclose(result.outputs["fc_output"], expected.asnumpy(), 1e-5)
    assert_allclose(result.grads["data"], executor.grad_dict["data"].asnumpy(), 1e-5)
    reduced = gt.extract(net, X, "odd", weights=weights, reduce="mean", engine="mxnet")
    assert_allclose(reduced.values["odd_output"], result.values["odd_output"].mean((2, 3)), 1e-5)


def test_mxnet_runs_a_ctc_loss_when_it_is_given_labels():
    scores = mx.sym.FullyConnected(mx.sym.var("data"), num_hidden=4, flatten=False, name="fc")
    net = mx.sym.MakeLoss(mx.sym.CTCLoss(scores, mx.sym.var("label"), name="ctc"), name="loss")
    weights = {"fc_weight": randn(4, 3), "fc_bias": randn(4)}
    inputs = {"data": randn(6, 2, 3), "label": np.float32([[1, 2], [3, 0]])}
    result = gt.extract(net, inputs, weights=weights, grad="loss", engine="mxnet")
    executor = bind(net, weights | inputs, ["data"])
    (expected,) = executor.forward(is_train=True)
    executor.backward()
    assert_allclose(result.outputs["loss_output"], expected.asnumpy(), 1e-5)
    assert_allclose(result.grads["data"], executor.grad_dict["data"].asnumpy(), 1e-4, 1e-6)


def test_mxnet_runs_a_loop():
    def step(x, state):
        state = mx.sym.Dropout(mx.sym.tanh(x + state))
        return state, state

    steps, _ = mx.sym.contrib.foreach(step, mx.sym.var("data"), mx.sym.zeros((3,)))
    x = randn(2, 3)
    (found,) = gt.extract(steps, x, engine="mxnet").outputs.values()
    assert_allclose(found, [np.tanh(x[0]), np.tanh(x[1] + np.tanh(x[0]))], 1e-5)


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"device": "cuda:7"}, gt.DeviceError, "sees 0 GPUs"),
        ({"provider": "CPUExecutionProvider"}, gt.InputError, "ONNX Runtime's"),
        ({"weights": None}, gt.ModelError, "--random-weights"),
        ({"patch": {"relu1": gt.ZeroChannels([4])}}, gt.InputError, "channel"),
        ({"patch": {"relu1": randn(7)}}, gt.InputError, "relu1"),
        ({"inputs": randn(1, 3, 8, 8)}, gt.GraphtapError, "conv1"),
    ],
)
def test_a_wrong_request_is_explained(options, error, words):
    with pytest.raises(error, match=words):
        gt.extract(NET, **{"inputs": X, "weights": WEIGHTS, "engine": "mxnet"} | options)


def test_an_operator_that_mxnet_lacks_is_named(tmp_path):
    (tmp_path / "odd.json").write_text(mx.sym.var("data").exp().tojson().replace('"exp"', '"Odd"'))
    with pytest.raises(gt.ModelError, match="Odd"):
        gt.extract(tmp_path / "odd.json", X, engine="mxnet")


def test_the_neuron_gives_one_table_on_both_engines():
    arguments = ["extract", str(NEURON), "-i", "x0=-1", "-i", "x1=-2", "--grad", "y"]
    arguments += ["--grad-parameters", "*", "--engine"]
    lowered, real = (CliRunner().invoke(main, [*arguments, engine]).output for engine in ENGINES)
    assert lowered == real
    assert all(number in real for number in ("0.731", "-0.590", "-0.534"))


def test_mxnet_is_imported_quietly_and_leaves_numpy_as_it_was():
    program = f"""
import os, numpy, graphtap as gt
before, environment = dict(vars(numpy)), os.environ.get("MXNET_SUBGRAPH_BACKEND")
import mxnet
gt.extract({str(NEURON)!r}, dict(x0=1.0, x1=1.0), grad="y", engine="mxnet")
added = vars(numpy).keys() - before.keys()
assert all(type(vars(numpy)[name]) is type(os) for name in added), added
assert all(vars(numpy)[name] is item for name, item in before.items())
assert os.environ.get("MXNET_SUBGRAPH_BACKEND") == environment
"""
    run = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (run.returncode, run.stdout, run.stderr) == (0, "", "")


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("shape", [(3, 2, 8, 8), (3, 2)])
def test_the_slopes_of_a_prelu_get_their_gradient(engine, shape):
    # MXNet can overwrite the output's gradient with the input's before it takes the slopes'.
    net = mx.sym.LeakyReLU(mx.sym.var("data") * 2, act_type="prelu", name="act") * 3
    x, slopes = randn(*shape), np.float32([0.25, -0.5])
    x[0, 0] = 0
    options = {"weights": {"act_gamma": slopes}, "grad_parameters": "*", "engine": engine}
    grads = gt.extract(net, x, "data", grad=True, **options).grads
    assert_allclose(
        grads["act_gamma"], 6 * np.minimum(x, 0).swapaxes(0, 1).reshape(2, -1).sum(1), 1e-5
    )
    assert_allclose(grads["data"], 6 * np.where(x.T > 0, 1, slopes[:, None]).T)
