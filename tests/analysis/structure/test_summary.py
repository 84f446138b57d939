"""Counts, against PyTorch's parameters and its FLOP counter, and against formulas."""

import io

import numpy as np
import onnx
import onnx_ir
import pytest
from onnx import helper, numpy_helper

import graphtap as gt
from harness.mxnet_files import SHARED, WEIGHTS, checkpoint, classifier
from harness.onnx_models import CNN, build, parse, randn

torch = pytest.importorskip("torch")

from torch.utils.flop_counter import FlopCounterMode  # noqa: E402

from tests.analysis.networks import exported, network  # noqa: E402


def flops(kind):
    """By module path, with the root at ''."""
    net, inputs = network(kind)
    with FlopCounterMode(display=False) as counter:
        net(*inputs)
    counts = counter.get_flop_counts()
    return {name.partition(".")[2]: sum(ops.values()) for name, ops in counts.items()}


def summary_of(kind, dynamo=False, **options):
    sizes = {} if dynamo else {"batch": 2, "length": 7} if kind == "text" else {"batch": 2}
    return gt.summary(exported(kind, dynamo, **options), dims=sizes)


def size(module):
    return sum(weight.numel() for weight in module.parameters())


@pytest.mark.parametrize(
    ("kind", "dynamo"),
    [(kind, False) for kind in ("cnn", "vit", "text", "odd")] + [("text", True), ("odd", True)],
)
def test_every_layer_counts_as_in_pytorch(kind, dynamo):
    found, (net, _), expected = summary_of(kind, dynamo), network(kind), flops(kind)
    assert (found.parameter_count, found.parameter_bytes) == (size(net), 4 * size(net))
    assert (2 * found.macs, found.macs_exact) == (expected[""], True)
    weighted = {path: m for path, m in net.named_modules() if path in expected and path}
    assert len(weighted) > 3
    for path, module in weighted.items():
        layer = found.layers[path]
        assert (layer.parameter_count, 2 * layer.macs) == (size(module), expected[path]), path


def test_output_shapes_and_memory_are_those_of_a_run():
    (net, inputs), seen = network("cnn"), {}
    hooks = [
        module.register_forward_hook(lambda m, x, y, path=path: seen.update({path: y}))
        for path, module in net.named_modules()
        if path
    ]
    net(*inputs)
    for hook in hooks:
        hook.remove()
    found = summary_of("cnn")
    assert set(found.layers) == set(seen)
    for path, y in seen.items():
        assert [(t.dtype, t.shape) for t in found.layers[path].outputs] == [("float32", y.shape)]
    assert found.layers["stem"].activation_bytes == seen["stem"].nbytes
    # Two convolutions, two rectifiers and a sum.
    assert found.layers["blocks.1"].activation_bytes == 5 * seen["blocks.1"].nbytes
    assert [(t.name, t.shape) for t in found.inputs] == [("x", (2, 3, 24, 32))]
    assert [(t.name, t.shape) for t in found.outputs] == [("logits", (2, 5))]


@pytest.mark.parametrize("options", [{"do_constant_folding": False}, {}, {"dynamo": True}])
def test_shared_weights_count_once_and_each_call_counts_its_products(options):
    found = summary_of("tied", **options)
    assert found.parameter_count == size(network("tied")[0]) == 30 * 12 + 12 * 13
    assert 2 * found.macs == flops("tied")[""]
    assert found.layers["words"].parameter_count == found.layers["head"].parameter_count == 360
    assert "counts once what several layers share" in str(found)


@pytest.mark.parametrize("dynamo", [False, True])
def test_masks_and_first_states_are_no_parameters(dynamo):
    assert summary_of("causal", dynamo).parameter_count == size(network("causal")[0])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["GRU", "LSTM"])
@pytest.mark.parametrize("layers", [1, 2])
def test_the_first_state_of_a_fixed_batch_is_no_parameter(kind, layers):
    net, file = getattr(torch.nn, kind)(3, 16, layers), io.BytesIO()
    torch.onnx.export(net, (torch.ones(5, 2, 3),), file, dynamo=False)
    assert gt.summary(file.getvalue()).parameter_count == size(net)


def test_running_statistics_are_told_apart():
    found = summary_of("normalised")
    assert found.statistic_count == 12
    assert found.parameter_count - found.statistic_count == size(network("normalised")[0])


def test_weights_in_constant_nodes_count_and_shape_constants_do_not():
    weight = numpy_helper.from_array(randn(6, 4))
    nodes = [
        helper.make_node("Constant", [], ["w"], value=weight),
        helper.make_node("Constant", [], ["flat"], value_ints=[-1, 6]),
        helper.make_node("Constant", [], ["half"], value_float=0.5),
        helper.make_node("Resize", ["x", "", "scales"], ["large"]),
        helper.make_node("Reshape", ["large", "flat"], ["rows"]),
        helper.make_node("MatMul", ["rows", "w"], ["product"]),
        helper.make_node("Mul", ["product", "half"], ["scaled"]),
        helper.make_node("Reshape", ["scaled", "shape"], ["y"]),
    ]
    settings = {"shape": np.array([2, -1]), "scales": np.float32([1, 2]), "unused": randn(9)}
    found = gt.summary(build(nodes, {"x": [5, 3]}, ["y"], settings))
    assert (found.parameter_count, found.macs) == (24, 5 * 6 * 4)


W = {"w": randn(4, 4)}
LOOP = """g (float[2,4] x, int64 n, bool c) => (y) {{
    y = Loop({}, , x) <body = b (int64 i, bool go, float[2,4] h) => (bool on, float[2,4] out) {{
        on = Identity(go) out = MatMul(h, w) }}> }}"""
BRANCHES = """g (float[2,4] x, bool c) => (y) { y = If(c) <
    then_branch = t () => (float[2,4] a) { a = MatMul(x, w) },
    else_branch = e () => (float[2,4] b) { h = MatMul(x, w) b = MatMul(h, w) }> }"""


@pytest.mark.parametrize(
    ("text", "weights", "macs", "exact"),
    [
        ("g (float[4,2] x) => (y) { y = Gemm<transA=1>(x, w) }", W, 2 * 4 * 4, True),
        ("g (float[4] x) => (y) { y = MatMul(x, w) }", W, 16, True),
        ("g (float[2,4] x) => (y) { v = MatMul(w, w) y = MatMul(x, v) }", W, 32, True),
        ("g (float[5,1,2,3] x, float[6,3,7] z) => (y) { y = MatMul(x, z) }", {}, 1260, True),
        (
            'g (float[2,3,4] x) => (y) { y = Einsum<equation="...j,jk->...k">(x, w) }',
            W,
            2 * 3 * 4 * 4,
            True,
        ),
        (
            "g (float[5,2,3] x) => (y) "
            '{ y = LSTM<hidden_size=4, direction="bidirectional">(x, w, r) }',
            {"w": randn(2, 16, 3), "r": randn(2, 16, 4)},
            5 * 2 * 2 * 16 * (3 + 4),
            True,
        ),
        (
            "g (float[2,3,5,4] q, float[2,3,7,4] k, float[2,3,7,6] v) => (y) "
            "{ y = Attention(q, k, v) }",
            {},
            2 * 3 * 5 * 7 * (4 + 6),
            True,
        ),
        (LOOP.format("three"), W | {"three": np.int64(3)}, 3 * 32, True),
        (LOOP.format("n"), W, 0, False),
        (BRANCHES, W, 2 * 32, True),
    ],
)
def test_products_follow_their_formulas(text, weights, macs, exact):
    found = gt.summary(parse(text, 23, weights))
    assert (found.macs, found.macs_exact) == (macs, exact)
    assert exact or "only a run can tell" in str(found)


def test_dynamic_sizes_are_named_and_can_be_set():
    model = gt.load(exported("text"))
    usual = gt.summary(model)
    assert usual.sizes["batch"] == 1
    assert f"batch=1, length={usual.sizes['length']}" in str(usual)
    assert gt.summary(model, dims={"batch": 3}).macs == 3 * usual.macs
    with pytest.raises(gt.InputError, match="It has: batch, length"):
        gt.summary(model, dims={"width": 3})


@pytest.mark.parametrize(
    ("options", "paths"),
    [
        ({"depth": 0}, "model"),
        ({"depth": 1}, "stem block pool fc"),
        ({"select": "stem"}, "stem stem.conv stem.relu"),
        ({"select": "stem", "depth": 0}, "stem"),
        ({"select": "op:Conv"}, "stem.conv block.conv1 block.conv2"),
        ({"select": ["fc", "*.relu?"]}, "block.relu1 block.relu2 fc"),
        ({"select": "conv0"}, "stem.conv"),
    ],
)
def test_depth_and_select_choose_layers_and_leave_the_totals(options, paths):
    found = gt.summary(CNN, **options)
    assert list(found.layers) == paths.split()
    assert found.parameter_count == 224 + 2 * 584 + 90


def test_weights_have_their_mean_and_std():
    net, _ = network("cnn")
    found = summary_of("cnn").parameters
    assert set(found) == set(net.state_dict())
    for path, weight in net.state_dict().items():
        own = found[path]
        assert (own.shape, own.count) == (weight.shape, weight.numel())
        expected = weight.double().mean().item(), weight.double().std(correction=0).item()
        assert (own.mean, own.std) == pytest.approx(expected, abs=1e-7)


def test_a_model_past_2_gb_is_summarised_without_reading_its_weights(tmp_path, monkeypatch):
    width, count = 16384, 3
    nodes = [helper.make_node("MatMul", [f"x{i}", f"w{i}"], [f"x{i + 1}"]) for i in range(count)]
    model, length = build(nodes, {"x0": [1, width]}, [f"x{count}"]), 4 * width**2
    for i in range(count):
        weight = model.graph.initializer.add(name=f"w{i}", dims=[width, width], data_type=1)
        weight.data_location = onnx.TensorProto.EXTERNAL
        for key, value in {"location": "weights", "offset": i * length, "length": length}.items():
            weight.external_data.add(key=key, value=str(value))
    (tmp_path / "large.onnx").write_bytes(model.SerializeToString())
    with (tmp_path / "weights").open("wb") as sparse:
        sparse.truncate(count * length)
    read = []
    for method in ("numpy", "tobytes", "tofile", "__array__", "_load"):
        monkeypatch.setattr(onnx_ir.ExternalTensor, method, lambda t, *a, **k: read.append(t.name))
    loaded = gt.load(tmp_path / "large.onnx")
    found = gt.summary(loaded)
    assert found.parameter_count == found.macs == count * width**2
    assert found.parameter_bytes > 2**31
    assert "3.2 GB" in str(found)
    assert "16384→16384" in str(loaded)
    assert "float32[16384,16384]" in str(loaded.parameters)
    assert read == []


@pytest.mark.parametrize("weights", [WEIGHTS, None], ids=["checkpoint", "symbol"])
def test_mxnet_models_count_alike_with_and_without_weights(tmp_path, weights):
    model = gt.load(checkpoint(tmp_path, classifier(), weights), shapes={"data": (1, 2, 5, 5)})
    found = gt.summary(model)
    assert found.parameter_count == sum(array.size for array in WEIGHTS.values())
    assert (found.statistic_count, found.macs) == (6, 5 * 5 * 2 * 3 + 75 * 4)
    assert found.layers["conv"].outputs[0].shape == (1, 3, 5, 5)


@pytest.mark.skipif(not SHARED.is_dir(), reason="../shared/mxnet is absent")
def test_mtcnn_counts_as_the_same_network_in_pytorch():
    nn = torch.nn
    pool = nn.MaxPool2d(3, 2, ceil_mode=True)
    net = nn.Sequential(
        *(nn.Conv2d(3, 28, 3), nn.PReLU(28), pool, nn.Conv2d(28, 48, 3), nn.PReLU(48), pool),
        *(nn.Conv2d(48, 64, 2), nn.PReLU(64), nn.Flatten(), nn.Linear(576, 128), nn.PReLU(128)),
        nn.Linear(128, 4 + 2),
    )
    with FlopCounterMode(display=False) as counter:
        net(torch.ones(1, 3, 24, 24))
    found = gt.summary(SHARED / "mtcnn_det2" / "model-symbol.json")
    assert (found.parameter_count, 2 * found.macs) == (size(net), counter.get_total_flops())
