"""Which layer each kernel's time goes to. How long it is belongs in the benchmarks."""

import csv
import json

import numpy as np
import pytest
from click.testing import CliRunner

import graphtap as gt
from graphtap.cli import main
from graphtap.engines import Runtime
from graphtap.engines.onnxruntime import profiling
from graphtap.engines.onnxruntime.profiling import Profiler
from harness.onnx_models import CNN, parse, randn


def kernels(model, feeds, folder):
    profiler = Profiler(gt.load(model).source.standard, Runtime(), "the model", folder)
    return [[node.name for node in kernel.nodes] for kernel in profiler.measure(feeds)[1]]


def test_every_kernel_and_every_node_is_accounted_for(cnn, tmp_path):
    groups = kernels(CNN, {"image": randn(2, 3, 32, 32)}, tmp_path)
    assert all(groups)
    assert {name for group in groups for name in group} == set(cnn.layers["model"].nodes)
    assert ["/stem/conv/Conv", "/stem/relu/Relu"] in groups


def test_a_written_out_activation_is_one_kernel(tmp_path):
    numbers = {"root": np.float32(2**0.5), "one": np.float32(1), "half": np.float32(0.5)}
    text = """g (float[N,8] x) => (float[N,8] y) {
        [before] h = Tanh (x)  [a] s = Div (h, root)  [b] e = Erf (s)  [c] p = Add (e, one)
        [d] m = Mul (h, p)  [e] g = Mul (m, half)  [after] y = Exp (g) }"""
    groups = kernels(parse(text, weights=numbers), {"x": randn(2, 8)}, tmp_path)
    assert groups == [["before"], ["a", "b", "c", "d", "e"], ["after"]]


def event(kind, name, start, duration, **args):
    return {"cat": kind, "name": name, "ts": start, "dur": duration, "args": args}


def test_a_loop_is_timed_without_its_inside():
    events = [
        event("Session", "model_run", 0, 100),
        event("Node", "loop_kernel_time", 5, 50),
        event("Node", "inner_kernel_time", 10, 15),
        event("Node", "inner_kernel_time", 30, 15),
        event("Node", "after_kernel_time", 60, 7),
    ]
    assert profiling._runs(events) == [{"loop": 20, "inner": 30, "after": 7}]  # noqa: SLF001


def test_a_gpus_kernels_count_and_not_their_launches():
    events = [
        event("Session", "model_run", 0, 100),
        event("Node", "conv_kernel_time", 5, 1),
        event("Kernel", "sgemm", 10, 40, parent_name="conv_kernel_time"),
        event("Kernel", "add_bias", 50, 2, parent_name="conv_kernel_time"),
    ]
    assert profiling._runs(events) == [{"conv": 42}]  # noqa: SLF001


def test_a_layers_time_includes_its_childrens(cnn):
    found = gt.summary(cnn, time=True, dims={"batch": 16})
    seconds = {path: layer.seconds for path, layer in found.layers.items()}
    assert seconds["stem"] == pytest.approx(seconds["stem.conv"] + seconds["stem.relu"])
    assert min(seconds["block.conv1"], seconds["block.conv2"], found.seconds) > 0
    assert seconds["block.relu1"] == 0
    assert gt.summary(cnn).layers["stem"].seconds is None


@pytest.mark.parametrize("timed", [[], ["--time"]])
def test_the_command_has_times_only_on_request(timed):
    def printed(*more):
        return CliRunner().invoke(main, ["summary", str(CNN), *timed, *more]).output

    assert (printed().split("\n")[0].split()[-1] == "time") == bool(timed)
    assert ("seconds" in json.loads(printed("--json"))["layers"][0]) == bool(timed)
    assert ("seconds" in next(csv.DictReader(printed("--csv").splitlines()))) == bool(timed)
