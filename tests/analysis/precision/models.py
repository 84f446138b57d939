"""Small float32 models, and what a plain session makes of their narrowed files."""

import onnx
import onnxruntime

import graphtap as gt
from harness.onnx_models import parse, randn, relative_error, run_plain

ROWS, IMAGES = randn(96, 16), randn(96, 4, 6, 6)
_WEIGHTS = {f"w{i}": randn(16, 16, seed=i) / 4 for i in (1, 2, 3)}
_KERNELS = {f"k{i}": randn(4, 4, 3, 3, seed=i) / 6 for i in (1, 2, 3)}
_OTHERS = {"b": randn(16, seed=4), "c": randn(4, seed=5)}
MLP = """[first] h = MatMul (x, w1) r = Relu (h) [second] g = Gemm (r, w2, b) s = Relu (g)
    [third] y = MatMul (s, w3)"""
CONVS = """[first] h = Conv <pads = [1, 1, 1, 1]> (x, k1) r = Relu (h)
    [second] g = Conv <pads = [1, 1, 1, 1]> (r, k2, c) s = Relu (g)
    [third] y = Conv <pads = [1, 1, 1, 1]> (s, k3)"""


def model(body, signature=None, opset=18, **weights):
    x = "float[N,4,6,6]" if "Conv" in body else "float[N,16]"
    every = _WEIGHTS | _KERNELS | _OTHERS | weights
    words = set(body.replace(",", " ").replace(")", " ").replace("(", " ").split())
    used = {name: array for name, array in every.items() if name in words}
    return parse(f"g {signature or f'({x} x) => ({x} y)'} {{ {body} }}", opset, used)


def with_weak_middle(body):
    """The second product has a huge weight in each channel, which meets only zeros."""
    weights = {name: x.copy() for name, x in (_WEIGHTS | _KERNELS).items()}
    weights["w1"][:, 0], weights["w2"][0] = 0, 40
    weights["k1"][0], weights["k2"][:, 0] = 0, 40
    return model(body, **weights)


def data_for(original):
    return IMAGES if any("Conv" in node.op_type for node in original.graph.node) else ROWS


def written(original, data=None, **options):
    """The file that `quantize` writes, and its record."""
    small = gt.quantize(original, data_for(original) if data is None else data, **options)
    small.save("small.onnx")
    onnx.checker.check_model("small.onnx", full_check=True)
    return onnx.load("small.onnx"), small.quantization


def unseen_error(original, small, part=...):
    x = {"x": randn(*data_for(original).shape, seed=99)}
    return relative_error(run_plain(small, x)["y"][part], run_plain(original, x)["y"][part])


def kernels(small):
    """The operators that a default session runs."""
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = "optimised.onnx", 4
    onnxruntime.InferenceSession(small.SerializeToString(), options, ["CPUExecutionProvider"])
    return [node.op_type for node in onnx.load("optimised.onnx").graph.node]
