"""Small float32 models that float16 breaks, each in its own way."""

import numpy as np
import onnx
from onnxruntime.transformers.onnx_model import OnnxModel

from harness.onnx_models import parse, randn

X = randn(4, 8)
_PRODUCT = "[product] y = MatMul (d, w)"
_NORM = f"""[square] s = Mul (x, x) [mean] v = ReduceMean (s, last) [root] r = Sqrt (v)
    [divide] d = Div (x, r) {_PRODUCT}"""
# For each: the nodes, an input, the culprits, and words of the first one's cause.
CASES = {
    "overflow": (_NORM, 1000 * X, ["square"], "overflows float16: it reaches 5.41e+06, and the"),
    "underflow": (_NORM, 5e-5 * X, ["square"], "underflows float16"),
    "underflow in one sample": (
        _NORM,
        X * np.float32([[1], [1], [5e-5], [1]]),
        ["square"],
        "underflows float16",
    ),
    "softmax written out": (
        f"[exp] e = Exp (x) [sum] t = ReduceSum (e, last) [divide] d = Div (e, t) {_PRODUCT}",
        10 * X,
        ["exp"],
        "the limit is 65504",
    ),
    "large constant": (
        f"[scale] s = Div (x, million) [tanh] d = Tanh (s) {_PRODUCT}",
        2e4 * X,
        ["scale"],
        "its constant of 1e+06 overflows float16",
    ),
    "too few digits": (
        f"[lift] s = Add (x, far) [sine] d = Sin (s) {_PRODUCT}",
        X,
        ["sine"],
        "needs more digits than float16 has",
    ),
}


def float_model(body, opset=18):
    numbers = {"million": np.float32(1e6), "far": np.float32(3000), "last": np.array([-1])}
    weights = {"w": randn(8, 8, seed=1), "ones": np.ones(8, "f")} | numbers
    used = {name: x for name, x in weights.items() if f"{name})" in body}
    return parse(f"g (float[N,8] x) => (float[N,8] y) {{ {body} }}", opset, used)


def in_float16(model, wide=()):
    """What ONNX Runtime's converter makes of a model, with the nodes `wide` on its block list."""
    copy = OnnxModel(onnx.load_from_string(model.SerializeToString()))
    copy.convert_float_to_float16(False, keep_io_types=True, node_block_list=list(wide))
    copy.topological_sort()
    return copy.model


def with_half_body(kind):
    """x² + x - x², computed in the type `kind`."""
    return float_model(
        f"h = Cast <to = {kind}> (x) s = Mul (h, h) t = Add (s, h) u = Sub (t, s) "
        "y = Cast <to = 1> (u)"
    )
