"""Symbols, Modules and Gluon blocks, and the files that MXNet writes of them."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import graphtap as gt
from graphtap.formats.mxnet.params import read_params
from graphtap.formats.mxnet.writing import params_chunks, symbol_json
from harness.mxnet_networks import assert_agree, both_engines
from harness.mxnet_reference import ENGINES, infer, mx, variables
from harness.onnx_models import randn
from tests.with_mxnet.test_engines import NET, WEIGHTS, X

nn, rnn = mx.gluon.nn, mx.gluon.rnn
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def ready(block, *inputs):
    """The block with seeded weights and statistics, and what it gives when it is called."""
    block.initialize()
    arguments = [mx.nd.array(x, dtype=x.dtype) for x in inputs]
    block(*arguments)
    for seed, (name, parameter) in enumerate(block.collect_params().items()):
        noise = 0.3 * randn(*parameter.shape, seed=seed)
        parameter.set_data(mx.nd.array(np.exp(noise) if name.endswith("var") else noise))
    return block, block(*arguments)


def stack(*makers):
    net = nn.HybridSequential(prefix="net_")
    with net.name_scope():
        net.add(*(make() for make in makers))
    return net


def stage():
    inner = nn.HybridSequential(prefix="stage1_")
    with inner.name_scope():
        inner.add(nn.Conv2D(3, 3), nn.BatchNorm(), nn.Activation("relu"))
    return inner


def cnn():
    return ready(stack(stage, nn.MaxPool2D, lambda: nn.Dropout(0.5), lambda: nn.Dense(4)), X)


class Unrolled(nn.HybridBlock):
    def __init__(self):
        super().__init__()
        self.cell = rnn.GRUCell(4)

    def hybrid_forward(self, F, x):
        return self.cell.unroll(3, x, layout="NTC", merge_outputs=True)[0]


class Gated(nn.HybridBlock):
    def __init__(self):
        super().__init__()
        self.scale = self.params.get("scale", shape=(1, 4))

    def hybrid_forward(self, F, a, b, scale):
        return F.broadcast_mul(a, scale), [F.sigmoid(b) * a]


TOKENS = np.float32([[1, 4, 2], [0, 3, 3]])
BLOCKS = {
    "cnn": (lambda: cnn()[0], X),
    "lstm": (lambda: stack(lambda: rnn.LSTM(4, 2, bidirectional=True)), randn(5, 2, 3)),
    "batch-first gru": (lambda: stack(lambda: rnn.GRU(4, layout="NTC")), randn(2, 5, 3)),
    "embedded": (lambda: stack(lambda: nn.Embedding(5, 3), lambda: rnn.RNN(4, 1)), TOKENS),
    "cell": (Unrolled, randn(2, 3, 5)),
    "norms": (lambda: stack(nn.InstanceNorm, nn.PReLU, nn.LayerNorm, nn.Swish, nn.GELU), X),
    "shuffle": (lambda: stack(lambda: mx.gluon.contrib.nn.PixelShuffle2D((1, 2))), X),
}


@pytest.mark.parametrize(("make", "x"), BLOCKS.values(), ids=BLOCKS)
def test_a_block_gives_what_calling_it_gives(make, x):
    block, expected = ready(make(), x)
    (output,) = gt.load(block, x).outputs
    results = both_engines(block, x, grad={output: randn(*expected.shape)}, grad_parameters=None)
    assert_agree(*results)
    assert_allclose(results[0].outputs[output], expected.asnumpy(), 1e-4, 1e-5)
    more = np.concatenate([x, x])[:3]
    found = gt.load(block).tap(output)(more).outputs[output]
    assert_allclose(found, block(mx.nd.array(more)).asnumpy(), 1e-4, 1e-5)


@pytest.mark.parametrize("engine", ENGINES)
def test_a_block_is_left_as_it_was(engine):
    block, expected = cnn()
    block.hybridize()
    before = {name: p.data().asnumpy() for name, p in block.collect_params().items()}
    gt.extract(block, X, grad="dense0", grad_parameters="*", engine=engine)
    for name, parameter in block.collect_params().items():
        assert_array_equal(parameter.data().asnumpy(), before[name])
    assert_allclose(block(mx.nd.array(X)).asnumpy(), expected.asnumpy(), 1e-4, 1e-5)


def test_gluon_prefixes_become_layer_paths(tmp_path):
    block, expected = cnn()
    block.hybridize()
    block(mx.nd.array(X))
    block.export(str(tmp_path / "net"), epoch=3)
    files = [str(tmp_path / name) for name in ("net-symbol.json", "net-0003.params")]
    imported = nn.SymbolBlock.imports(files[0], "data", files[1])
    for source in (block, tmp_path / "net", imported):
        result = gt.extract(source, X)
        assert_allclose(result.outputs["net_dense0_fwd_output"], expected.asnumpy(), 1e-4, 1e-5)
        assert result.forward_output["stage1"].get_value().shape == (3, 3, 6, 6)
        found = result.parameters["stage1.batchnorm0.running_var"].get_value()
        assert_array_equal(found, block[0][1].running_var.data().asnumpy())


def test_weights_saved_by_structure_are_explained(tmp_path):
    block, _ = cnn()
    block.save_parameters(str(tmp_path / "net.params"))
    with pytest.raises(gt.ModelError, match="save_parameters"):
        gt.load(block(mx.sym.var("data")), weights=tmp_path / "net.params")


@pytest.mark.parametrize("engine", ENGINES)
def test_a_block_can_have_several_inputs_and_outputs(engine):
    a, b = randn(2, 4), randn(2, 4, seed=1)
    block, (first, (second,)) = ready(Gated(), a, b)
    for inputs in ({"data0": a, "data1": b}, {"a": a, "b": b}):
        found = gt.extract(block, inputs, engine=engine).outputs.values()
        assert_allclose(list(found), [first.asnumpy(), second.asnumpy()], 1e-5)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (nn.Sequential, "cannot be hybridized"),
        (lambda: nn.HybridLambda(lambda F, x: x * x.shape[0]), "cannot be traced"),
        (lambda: nn.Dense(3), "--random-weights"),
    ],
)
def test_a_block_that_cannot_run_is_explained(make, words):
    with pytest.raises(gt.ModelError, match=words):
        gt.extract(make(), X)


@pytest.mark.parametrize("engine", ENGINES)
def test_a_module_is_read_bound_or_not(engine, tmp_path):
    module = mx.mod.Module(NET, label_names=["p_label"])
    module.bind([("data", X.shape)], [("p_label", (3,))], for_training=False)
    arrays = {name: mx.nd.array(array) for name, array in WEIGHTS.items()}
    module.set_params(arrays, arrays, allow_extra=True)
    module.save_checkpoint(str(tmp_path / "net"), 2)
    expected = module.predict(X).asnumpy()
    assert gt.load(module).inputs["data"].shape[1:] == X.shape[1:]
    _, *pair = mx.model.load_checkpoint(str(tmp_path / "net"), 2)
    unbound = mx.mod.Module.load(str(tmp_path / "net"), 2, label_names=["p_label"])
    for source, weights in ((module, None), (unbound, None), (NET, pair), (tmp_path / "net", None)):
        found = gt.extract(source, mx.nd.array(X), weights=weights, engine=engine)
        assert_allclose(found.outputs["p_output"], expected, 1e-4)


@pytest.mark.parametrize("fused", [False, True])
def test_the_cells_of_the_symbol_api_find_their_batch(fused):
    cell = mx.rnn.FusedRNNCell(4, 2, bidirectional=True) if fused else mx.rnn.SequentialRNNCell()
    for layer in () if fused else range(2):
        cell.add(mx.rnn.LSTMCell(4, prefix=f"l{layer}_"))
    net, _ = cell.unroll(3, mx.sym.var("data"), merge_outputs=True)
    arrays = variables(net, {"data": (5, 3, 2)})
    ((name, expected),) = infer(net, arrays).items()
    results = both_engines(net, arrays.pop("data"), arrays, grad=name, grad_parameters="*")
    assert_agree(*results)
    assert_allclose(results[0].outputs[name], expected, 1e-4, 1e-6)


# On a CPU, each engine has convolutions in one of these.
@pytest.mark.parametrize(("dtype", "engine"), [("float16", "onnxruntime"), ("float64", "mxnet")])
def test_a_network_keeps_its_type(dtype, engine):
    sym = mx.sym
    x = sym.Convolution(sym.var("data"), kernel=(3, 3), num_filter=2, name="conv")
    net = sym.Pooling(sym.BatchNorm(x, fix_gamma=False, name="bn"), kernel=(2, 2), name="pool")
    arrays = variables(net, {"data": X})
    expected = infer(net, arrays)["pool_output"]
    # MXNet keeps the statistics of a float16 network in float32.
    kept = ("bn",) if dtype == "float16" else ()
    arrays = {n: a if n.startswith(kept) else a.astype(dtype) for n, a in arrays.items()}
    result = gt.extract(net, arrays.pop("data"), weights=arrays, grad="pool", engine=engine)
    assert result.outputs["pool_output"].dtype == result.grads["data"].dtype == dtype
    assert_allclose(result.outputs["pool_output"], expected, atol=2e-2 if kept else 1e-5)


def test_arrays_of_every_kind_are_read_as_mxnet_saved_them(tmp_path):
    holes = randn(5, 4) * (randn(5, 4, seed=1) > 0) * np.float32([[1], [0], [1], [1], [0]])
    types = ("float16", "float32", "float64", "uint8", "int8", "int32", "int64")
    saved = {dtype: mx.nd.array(abs(holes) * 9, dtype=dtype) for dtype in types}
    for kind in ("csr", "row_sparse"):
        saved[kind] = mx.nd.array(holes).tostype(kind)
        saved[f"empty {kind}"] = mx.nd.sparse.zeros(kind, (2, 3))
    with mx.np_shape():
        modern = {"scalar": mx.nd.ones(()), "empty": mx.nd.ones((0, 3)), "x": mx.nd.array(holes)}
        mx.nd.save(str(tmp_path / "v3.params"), modern)
        expected = {name: array.asnumpy() for name, array in modern.items()}
    mx.nd.save(str(tmp_path / "v2.params"), saved)
    expected |= {name: array.asnumpy() for name, array in saved.items()}
    found = read_params(tmp_path / "v3.params") | read_params(tmp_path / "v2.params")
    assert list(found) == list(expected)
    for name, array in expected.items():
        assert_array_equal(found[name], array, strict=True)


def test_mxnet_loads_what_graphtap_writes(tmp_path):
    symbol = gt.load(NET, X, weights=WEIGHTS).source.native.symbol
    (tmp_path / "net-symbol.json").write_text(symbol_json(symbol))
    (tmp_path / "net-0000.params").write_bytes(b"".join(params_chunks(symbol, WEIGHTS)))
    loaded, arguments, states = mx.model.load_checkpoint(str(tmp_path / "net"), 0)
    assert loaded.get_internals().list_outputs() == NET.get_internals().list_outputs()
    assert sorted(states) == sorted(NET.list_auxiliary_states())
    for name, array in (arguments | states).items():
        assert_array_equal(array.asnumpy(), WEIGHTS[name], strict=True)
