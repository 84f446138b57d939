"""Summaries of trees of weights, and the functions and layouts of live models."""

import re

import numpy as np
import pytest

import graphtap as gt
from harness.onnx_models import randn

torch, jax = pytest.importorskip("torch"), pytest.importorskip("jax")
from flax import linen, nnx  # noqa: E402

F = torch.nn.functional


def test_a_nested_dict_prints_as_a_tree():
    tree = {"b": [{"w": randn(2, 3)}, {"w": randn(3)}], "a": {"s": np.int8(1)}, "epoch": 3}
    summary = gt.summary(tree)
    assert [line.split() for line in str(summary).splitlines()[1:8]] == [
        ["b", "9"],
        [".0", "6"],
        [".w", "float32", "2×3", "6"],
        [".1", "3"],
        [".w", "float32", "3", "3"],
        ["a", "1"],
        [".s", "int8", "scalar", "1"],
    ]
    assert (summary.parameter_count, summary.parameter_bytes) == (10, 37)
    assert summary.parameters["b.0.w"].std == pytest.approx(tree["b"][0]["w"].std())
    assert summary.notes[0].endswith("left out: epoch.") and "<td" in summary._repr_html_()
    assert [row.path for row in gt.summary(tree, depth=1).rows] == ["b", "a"]
    assert [row.path for row in gt.summary(tree, select="b.1").rows] == ["b.1", "b.1.w"]
    assert list(gt.summary(tree, select="*.w").parameters) == ["b.0.w", "b.1.w"]
    with pytest.raises(gt.InputError, match="holds no arrays"):
        gt.summary({"epoch": 3})


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_state_dict(device):
    nn = torch.nn
    with torch.device(device):
        net = nn.Sequential(nn.Embedding(5, 4), nn.BatchNorm1d(4), nn.Linear(4, 5)).bfloat16()
    if device == "cpu":
        net[2].weight = net[0].weight
    summary = gt.summary(net.state_dict())
    assert list(summary.parameters) == list(net.state_dict())
    assert summary.statistic_count == sum(buffer.numel() for buffer in net.buffers())
    trained = summary.parameter_count - summary.statistic_count
    assert trained == sum(weight.numel() for weight in net.parameters())
    row = summary.parameters["1.weight"]
    assert (row.dtype, row.bytes) == ("bfloat16", 8)
    assert row.mean == 1 if device == "cpu" else np.isnan(row.mean)


def test_flax_variables_and_an_mlx_module():
    boxed = linen.with_partitioning(linen.initializers.ones, (None, "model"))
    net = linen.Sequential([linen.Dense(3, kernel_init=boxed), linen.BatchNorm(True)])
    live = nnx.Sequential(nnx.Linear(4, 3, rngs=nnx.Rngs(0)), nnx.BatchNorm(3, rngs=nnx.Rngs(0)))
    mlx = pytest.importorskip("mlx.nn")
    port = mlx.Sequential(mlx.Linear(4, 3), mlx.BatchNorm(3))
    variables = net.init(jax.random.key(0), randn(1, 4))
    shapes = jax.eval_shape(net.init, jax.random.key(0), randn(1, 4))
    for tree in (variables, {**shapes, "key": jax.random.key(0)}, nnx.state(live), port):
        summary = gt.summary(tree)
        assert (summary.parameter_count, summary.statistic_count) == (15 + 12, 6)
        assert summary.parameter_bytes == 4 * 27
        assert all(isinstance(row.std, float) for row in summary.parameters.values())
    assert gt.summary(variables).parameters["params.layers_0.kernel"].mean == 1


def test_equal_blocks_of_a_large_tree_are_added_up():
    tree = {"h": {i: {"w": randn(2, 2), "b": randn(2)} for i in range(30)}}
    assert re.search(r"\.0-29 +30 × +180\n", str(gt.summary(tree)))


FLAX = {
    "ReLU": nnx.relu,
    "GELU": nnx.gelu,
    "SiLU": nnx.silu,
    "ELU": nnx.elu,
    "SELU": nnx.selu,
    "LeakyReLU": nnx.leaky_relu,
    "Mish": jax.nn.mish,
    "Softplus": nnx.softplus,
    "ReLU6": nnx.relu6,
    "HardSwish": nnx.hard_swish,
    "HardSigmoid": nnx.hard_sigmoid,
    "AveragePool": lambda x: nnx.avg_pool(x, (2, 2), (2, 2)),
    "MaxPool": lambda x: nnx.max_pool(x, (2, 1), (2, 1)),
    "GlobalAveragePool": lambda x: x.mean((1, 2)),
    "Softmax": nnx.softmax,
    "LogSoftmax": nnx.log_softmax,
}


def test_a_flax_model_shows_its_functions_and_is_drawn_with_channels_last():
    exact = [lambda x: nnx.gelu(x, approximate=False)]
    conv = nnx.Conv(3, 5, (3, 3), rngs=nnx.Rngs(0))
    model = gt.load(nnx.Sequential(conv, *exact, *FLAX.values()), randn(1, 8, 12, 3))
    summary = gt.summary(model)
    assert [row.type for row in summary.rows] == ["Conv", "GELU", *FLAX]
    assert list(summary.layers) == ["layers.0"]
    shapes = {row.type: row.outputs[0].shape for row in summary.rows}
    assert (shapes["AveragePool"], shapes["MaxPool"]) == ((1, 4, 6, 5), (1, 2, 6, 5))
    assert "averagepool(): AveragePool(kernel=2×2, stride=2)" in str(model)
    assert re.findall(r">(\d+×\d+×\d+)<", gt.draw(model).svg) == [
        "8×12×3",
        "8×12×5",
        "4×6×5",
        "2×6×5",
    ]


def test_a_pytorch_model_shows_its_functions_where_it_calls_them():
    class Block(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.act = torch.nn.Conv2d(3, 3, 1), torch.nn.SiLU()

        def forward(self, x):
            return F.max_pool2d(F.relu6(self.act(self.conv(F.silu(x)))), 2)

    model = gt.load(torch.nn.Sequential(Block()), randn(1, 3, 4, 6))
    rows = [(row.path, row.type) for row in gt.summary(model).rows]
    assert rows[1:] == [
        ("0.silu()", "SiLU"),
        ("0.conv", "Conv2d"),
        ("0.act", "SiLU"),
        ("0.relu6()", "ReLU6"),
        ("0.maxpool()", "MaxPool"),
    ]
    assert ">3×2×3<" in gt.draw(model).svg
