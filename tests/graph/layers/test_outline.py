"""Layers, weights and tensors, under the names that a model's author knows."""

import pickle

import networkx as nx
import numpy as np
import pytest
from onnx import helper

import graphtap as gt
from harness.onnx_models import build, parse, randn, relative_error

torch = pytest.importorskip("torch")
nn = torch.nn


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.conv1 = nn.Conv2d(width, width, 3, padding=1)
        self.relu = nn.ReLU()
        self.conv2 = nn.Conv2d(width, width, 3, padding=1)
        self.downsample = nn.Sequential(nn.Conv2d(width, width, 1))

    def forward(self, x):
        return self.relu(self.conv2(self.relu(self.conv1(x))) + self.downsample(x))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 4, 3)
        self.conv_1 = nn.Conv2d(4, 4, 1)
        self.layer1 = nn.Sequential(*(Block(4) for _ in range(11)))
        self.heads = nn.ModuleDict({"fc": nn.Linear(6, 5)})

    def forward(self, x):
        return self.heads["fc"](self.layer1(self.conv_1(self.conv(x))))


def hooked(net, x):
    """The inputs and outputs of each call of each module."""
    inputs, outputs, handles = {}, {}, []
    for path, module in net.named_modules():

        def hook(module, given, made, path=path or "model"):
            if isinstance(made, torch.Tensor):
                inputs.setdefault(path, []).append(given[0].numpy().copy())
                outputs.setdefault(path, []).append(made.numpy().copy())

        handles.append(module.register_forward_hook(hook))
    with torch.no_grad():
        net(torch.from_numpy(x))
    for handle in handles:
        handle.remove()
    return inputs, outputs


def export(net, x, path, dynamo):
    sizes = {"dynamic_shapes": ({0: "batch"},)} if dynamo else {"dynamic_axes": {"x": {0: "batch"}}}
    example = (torch.from_numpy(x),)
    torch.onnx.export(net, example, path, dynamo=dynamo, input_names=["x"], verbose=False, **sizes)
    return gt.load(path)


exporters = pytest.mark.parametrize("dynamo", [False, True], ids=["tracer", "export"])
pytestmark = pytest.mark.filterwarnings("ignore")


@exporters
def test_views_equal_pytorchs_hooks_and_parameters_key_for_key(dynamo, tmp_path):
    torch.manual_seed(0)
    net, x = Net().eval(), randn(2, 3, 8, 8)
    result = export(net, x, tmp_path / "net.onnx", dynamo).tap()(x)
    views = result.forward_input, result.forward_output
    for view, expected in zip(views, hooked(net, x), strict=True):
        found = view.get_dict()
        assert found.keys() == expected.keys()
        for path, calls in expected.items():
            assert isinstance(found[path], tuple) == (len(calls) > 1)
            assert relative_error(found[path], calls if len(calls) > 1 else calls[0]) < 1e-5
    weights = {path: p.detach().numpy() for path, p in net.named_parameters()}
    weights["heads.fc.weight"] = weights["heads.fc.weight"].T
    assert set(result.parameters.keys()) == weights.keys()
    assert all(np.array_equal(result.parameters[p].get_value(), w) for p, w in weights.items())
    assert result.forward_output["layer1.*.conv1"].keys() == [
        f"layer1.{i}.conv1" for i in range(11)
    ]
    assert result.forward_output["layer1.0.relu"].deep.keys() == [
        "layer1.0.relu/0",
        "layer1.0.relu/1",
    ]


@exporters
def test_resnets_inner_values_equal_pytorchs_hooks(dynamo, tmp_path):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[2, 2])
    net, x = transformers.ResNetForImageClassification(config).eval(), randn(2, 3, 32, 32)
    found = export(net, x, tmp_path / "resnet.onnx", dynamo).tap()(x).forward_output.get_dict()
    _, expected = hooked(net, x)
    # Both exporters fold each normalisation into its convolution, and keep one of the names.
    expected = {p: expected[p.replace(".convolution", ".normalization")][0] for p in expected}
    assert len(found.keys() & expected.keys()) > 50
    assert found.keys() - expected.keys() <= {"model", "resnet", "resnet.encoder"}
    assert all(relative_error(found[p], expected[p]) < 1e-5 for p in found.keys() & expected.keys())


@exporters
def test_a_fused_convolution_answers_to_its_name_and_the_result_pickles(dynamo, tmp_path):
    torch.manual_seed(0)
    net, x = nn.Sequential(), randn(2, 32, 8, 8)
    net.conv1, net.bn1 = nn.Conv2d(32, 32, 3), nn.BatchNorm2d(32)
    net.bn1.running_mean.fill_(3)
    result = export(net.eval(), x, tmp_path / "net.onnx", dynamo).tap("conv1")(x)
    weight = result.parameters["conv1.weight"].get_value()
    copy = pickle.loads(pickle.dumps(result))
    assert (
        relative_error(copy.forward_output["conv?"].get_value(), hooked(net, x)[1]["bn1"][0]) < 1e-5
    )
    assert np.array_equal(copy.parameters["conv1.weight"].get_value(), weight)


def test_weights_that_the_tracer_merged_for_being_equal_stay_apart(tmp_path):
    torch.manual_seed(0)
    net, x = nn.Sequential(nn.LayerNorm(4), nn.Linear(4, 4), nn.LayerNorm(4)).eval(), randn(2, 4)
    model = export(net, x, tmp_path / "net.onnx", dynamo=False)
    assert list(model.layers) == ["model", "0", "1", "2"]
    grads = model.tap([], grad="model[:, 0]", grad_parameters="*")(x).grads
    net(torch.from_numpy(x))[:, 0].sum().backward()
    assert all(relative_error(grads[path], p.grad) < 1e-4 for path, p in net.named_parameters())


def test_attention_inside_pytorchs_encoder_is_pooled_by_sample(tmp_path):
    net, x = nn.Sequential(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)), randn(3, 5, 8)
    result = export(net, x, tmp_path / "net.onnx", dynamo=False).tap(reduce="mean")(x)
    assert not result.notes
    assert {len(result.values[name]) for name in result.values.match("op:Transpose")} == {3, 6}


def chain(*names):
    nodes = [helper.make_node("Relu", [f"t{i}"], [f"t{i + 1}"], n) for i, n in enumerate(names)]
    return gt.load(build(nodes, {"t0": ["N", 3]}, [f"t{len(names)}"]))


@pytest.mark.parametrize(
    ("nodes", "paths"),
    [
        (["first", "", "first"], ["first", "Relu_1", "first_1"]),
        (["block1/conv/Conv2D", "block1/act/Relu"], ["block1", "block1.conv", "block1.act"]),
        (["StatefulPartitionedCall/net/d/Relu;net/d/BiasAdd", "out"], ["net", "net.d", "out"]),
        (["model/dense/Relu", "model/dense_1/Relu"], ["model.dense", "model.dense_1"]),
        (["/model/layers.0/Relu", "/head/Relu"], ["model.model", "model.layers.0", "head"]),
        (["/0/0.1/Relu", "/1/Relu", "/Relu"], ["0", "0.1", "1"]),
        (["8k//enc/enc.0/Relu"], ["8k", "8k.enc", "8k.enc.0"]),
    ],
)
def test_layer_paths(nodes, paths):
    assert list(chain(*nodes).layers) == ["model", *paths]


def test_weights_in_constant_nodes_count_and_settings_do_not():
    model = parse("""g (float[N,2] x) => (float[] y) {
      w = Constant <value = float[2,2] {1,2,3,4}> ()
      half = Constant <value = float {0.5}> ()
      scales = Constant <value = float[2] {1,2}> ()
      [fc] h = MatMul (x, w)
      [again] g = MatMul (h, w)
      s = Mul (g, half)
      y = Resize (s, "", scales)
    }""")
    assert {k: v.tolist() for k, v in gt.load(model).parameters.get_dict().items()} == {
        "fc.w": [[1, 2], [3, 4]]
    }


def test_tensors_have_symbolic_shapes_before_any_run():
    model = gt.load(
        parse(
            """g (float[batch,time,6] x) => (float[] y) {
          [sizes] s = Shape <end = 2> (x)
          target = Concat <axis = 0> (s, heads)
          [split] r = Reshape (x, target)
          m = Flatten <axis = 2> (r)
          y = NonZero (m)
        }""",
            weights={"heads": [2, -1]},
        )
    )
    r = model.tensors["r"]
    assert (r.name, r.dtype, r.shape, r.producer) == (
        "r",
        np.float32,
        ("batch", "time", 2, 3),
        "split",
    )
    assert model.tensors["m"].shape == ("batch*time", 6)
    assert model.tensors["y"].shape == (2, None)
    assert [t.kind for t in model.tensors.values()] == [
        "data",
        "shape",
        "shape",
        "data",
        "data",
        "data",
    ]
    graph = model.to_networkx()
    assert nx.is_directed_acyclic_graph(graph)
    assert set(graph.predecessors("split")) == {"x", "Concat_1"}
    assert graph.edges["x", "split"]["tensors"] == ("x",)
    with pytest.raises(KeyError, match="Nearest: target"):
        model.tensors["targte"]


def test_a_pool_that_rounds_up_may_be_larger_than_its_input():
    pool = "AveragePool <kernel_shape = [9, 9], strides = [9, 9], ceil_mode = 1>"
    model = gt.load(parse(f"g (float[2,3,7,7] x) => (y) {{ y = {pool} (x) }}"))
    assert model.tensors["y"].shape == model.tap()(randn(2, 3, 7, 7)).values["y"].shape
