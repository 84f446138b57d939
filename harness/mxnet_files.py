"""Writes checkpoints byte by byte, as MXNet's sources lay them out."""

import json
import struct
from pathlib import Path

import numpy as np

from harness.onnx_models import randn

ROOT = Path(__file__).resolve().parents[1]
SHARED = ROOT.parent / "shared" / "mxnet"
V1, V2, V3 = 0xF993FAC8, 0xF993FAC9, 0xF993FACA
TYPES = "float32 float64 float16 uint8 int32 int8 int64 bool int16 uint16 uint32 uint64 bfloat16"


def shape(sizes):
    return struct.pack(f"<i{len(sizes)}q", len(sizes), *sizes)


def code(array):
    return struct.pack("<i", TYPES.split().index(array.dtype.name))


def dense(array, magic=V2):
    if magic is None:
        start = struct.pack(f"<{array.ndim + 1}I", array.ndim, *array.shape)
    else:
        start = struct.pack("<I", magic) + (b"" if magic == V1 else bytes(4)) + shape(array.shape)
    return start + struct.pack("<ii", 1, 0) + code(array) + array.tobytes()


def sparse(sizes, values, *indices):
    """Row-sparse with one list of indices, and CSR with two."""
    indices = [np.array(index, np.int64) for index in indices]
    start = struct.pack("<Ii", V2, len(indices)) + shape(values.shape) + shape(sizes)
    start += struct.pack("<ii", 1, 0) + code(values)
    start += b"".join(code(index) + shape(index.shape) for index in indices)
    return start + b"".join(array.tobytes() for array in (values, *indices))


def params(arrays):
    """`arrays` holds arrays, or their records, by name."""
    records = [a if isinstance(a, bytes) else dense(a) for a in arrays.values()]
    names = [struct.pack("<Q", len(name.encode())) + name.encode() for name in arrays]
    count = struct.pack("<Q", len(arrays))
    return b"".join([struct.pack("<QQ", 0x112, 0), count, *records, count, *names])


def symbol(*steps, heads=None, key="attrs"):
    """Each step is (operator, name, inputs, attributes). Unknown inputs are variables."""
    nodes, places = [], {}

    def entry(name):
        name, _, slot = name.partition("#")
        if name not in places:
            places[name] = len(nodes)
            nodes.append({"op": "null", "name": name, "inputs": []})
        return [places[name], int(slot or 0)] + [0] * (key != "param")

    for op, name, inputs, *attrs in steps:
        node = {"op": op, "name": name, "inputs": list(map(entry, inputs.split()))}
        node[key] = {k: str(value) for given in attrs for k, value in given.items()}
        places[name] = len(nodes)
        nodes.append(node)
    ends = list(map(entry, (heads or steps[-1][1]).split()))
    version = {"param": None, "attr": 905, "attrs": 10901}[key]
    settings = {"attrs": {"mxnet_version": ["int", version]}} if version else {}
    return {"nodes": nodes, "heads": ends} | settings


def checkpoint(folder, document, weights=None, epoch=0):
    (folder / "net-symbol.json").write_text(json.dumps(document))
    if weights is not None:
        (folder / f"net-{epoch:04}.params").write_bytes(params(weights))
    return folder / "net-symbol.json"


def classifier(key="attrs"):
    """A small network for 2×5×5 images."""
    statistics = "" if key == "param" else " bn_moving_mean bn_moving_var"
    return symbol(
        ("Convolution", "conv", "data conv_weight conv_bias", {"kernel": (1, 1), "num_filter": 3}),
        ("BatchNorm", "bn", "conv bn_gamma bn_beta" + statistics),
        ("Activation", "relu", "bn", {"act_type": "relu"}),
        ("FullyConnected", "fc", "relu fc_weight", {"num_hidden": 4, "no_bias": True}),
        ("SoftmaxOutput", "prob", "fc prob_label"),
        key=key,
    )


WEIGHTS = {
    "arg:conv_weight": randn(3, 2, 1, 1),
    "arg:conv_bias": randn(3, seed=1),
    "arg:bn_gamma": randn(3, seed=2),
    "arg:bn_beta": randn(3, seed=3),
    "aux:bn_moving_mean": randn(3, seed=4),
    "aux:bn_moving_var": np.exp(randn(3, seed=5)),
    "arg:fc_weight": 0.1 * randn(4, 75, seed=6),
}
IMAGES = randn(2, 2, 5, 5, seed=7)
ROWS = sparse((4, 2), np.float32([[1, 2], [3, 4]]), [1, 3])
CSR = sparse((3, 3), np.float32([5, 6, 7]), [0, 2, 2, 3], [0, 2, 1])
MIXED = params(
    {str(magic): dense(randn(2, 3), magic) for magic in (None, V1, V2, V3)} | {"r": ROWS, "c": CSR}
)


def classified(images):
    """What the classifier gives. BatchNorm's defaults fix gamma at 1, and epsilon at 0.001."""
    filters, bias, _, beta, mean, variance, dense_weight = WEIGHTS.values()
    x = np.einsum("nchw,fc->nhwf", images, filters[..., 0, 0]) + bias
    x = np.maximum((x - mean) / np.sqrt(variance + 1e-3) + beta, 0)
    scores = np.exp(np.moveaxis(x, -1, 1).reshape(len(x), -1) @ dense_weight.T)
    return scores / scores.sum(1, keepdims=True)
