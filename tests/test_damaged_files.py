"""Files with changed bytes either open, or give one of graphtap's errors.

GRAPHTAP_MUTATIONS sets how many seeded changes each file gets.
"""

import contextlib
import json
import os
import random
import re
from pathlib import Path

import numpy as np
import onnx
import pytest

import graphtap as gt
from harness.onnx_models import parse, randn

COUNT = int(os.environ.get("GRAPHTAP_MUTATIONS", 100))
X = randn(4, 2, 4, 4)
MODELS = {
    "layers": """g (float[N,2,4,4] x) => (float[N,3] y) <int64[2] s = {-1, 8}> {
        c = Conv <pads = [1, 1, 1, 1], strides = [1, 1]> (x, k)
        p = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (c)
        t = Transpose <perm = [0, 2, 3, 1]> (p)  f = Reshape(t, s)
        h = Gemm <transB = 1> (f, w)  y = Softmax <axis = 1> (h) }""",
    "control flow": """g (float[N,2,4,4] x) => (float[N,2,4,4] y, string[N] text) {
        on = Constant <value = bool {1}> ()  axes = Constant <value_ints = [1, 2, 3]> ()
        m = ReduceMean <keepdims = 0> (x, axes)  text = Cast <to = 8> (m)
        y = If (on) <then_branch = a () => (float[N,2,4,4] u) { u = Neg(x) },
                     else_branch = b () => (float[N,2,4,4] v) { v = Abs(x) }> }""",
}
ODD_VALUES = (None, -1, 2**70, 1.5, "", "text", True, [], [[]], [1], {}, {"key": "y"})


def model(name):
    return parse(MODELS[name], weights={"k": randn(2, 2, 3, 3), "w": randn(3, 8)})


def changed_bytes(content, rng):
    content, at = bytearray(content), rng.randrange(len(content))
    match rng.randrange(8):
        case 0:
            del content[at : at + rng.choice([1, 8, len(content)])]
        case 1 | 2 | 3:
            content[at] ^= 1 << rng.randrange(8)
        case _:
            for _ in range(rng.randint(1, 3)):
                content[rng.randrange(len(content))] = rng.randrange(256)
    return bytes(content)


def changed_json(value, rng):
    """JSON data with one part, at any depth, replaced or removed."""
    if not value or not isinstance(value, list | dict) or rng.random() < 0.1:
        return rng.choice(ODD_VALUES)
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if rng.random() < 0.1:
        del value[key]
    else:
        value[key] = changed_json(value[key], rng)
    return value


def changed_header(content, rng):
    """A manifest or a safetensors file that still parses, but says something else."""
    if re.match(rb"\{\s*\"format", content):
        return json.dumps(changed_json(json.loads(content), rng)).encode()
    end = 8 + int.from_bytes(content[:8], "little")
    table = json.loads(content[8:end])
    header = changed_json(json.loads(table["__metadata__"]["graphtap"]), rng)
    table["__metadata__"]["graphtap"] = json.dumps(header)
    text = json.dumps(changed_json(table, rng) if rng.random() < 0.2 else table).encode()
    return len(text).to_bytes(8, "little") + text + content[end:]


def check(path, change, *readers):
    content, failures, refused = Path(path).read_bytes(), {}, 0
    for seed in range(COUNT):
        Path(path).write_bytes(change(content, random.Random(seed)))
        for read in readers:
            try:
                read()
            except gt.GraphtapError:
                refused += 1
            except Exception as error:
                frame = error.__traceback__
                while frame.tb_next:
                    frame = frame.tb_next
                where = f"{frame.tb_frame.f_code.co_filename}:{frame.tb_lineno}"
                failures.setdefault(where, f"seed {seed}: {error!r:.200}")
    assert not failures, "\n".join(map(" ".join, failures.items()))
    assert refused


@pytest.mark.parametrize("name", MODELS)
def test_an_onnx_file(name):
    onnx.save(model(name), "m.onnx")
    check(
        "m.onnx",
        changed_bytes,
        lambda: str(gt.summary("m.onnx")),
        lambda: gt.load("m.onnx").parameters.get_dict(),
        lambda: gt.extract("m.onnx", X, grad="y", reduce="mean"),
        lambda: gt.extract("m.onnx", X),
    )


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"data_type": 5}, "of another type"),
        ({"data_type": 0}, "no type"),
        ({"dims": [3]}, "shape"),
    ],
)
def test_a_weight_whose_numbers_do_not_fit_it(fields, words):
    damaged = model("layers")
    damaged.graph.initializer[0].MergeFrom(onnx.TensorProto(**fields))
    with pytest.raises(gt.ModelError, match=words):
        gt.load(damaged)


def read_store():
    run = gt.open("run")
    repr((run, run.notes, run.skipped, run.rows, run.labels, run.loss))
    for column in run.values.values():
        if getattr(column, "by", None) == "sample":
            assert len(column[:]) == len(run.ids)
        repr(column)
    with contextlib.suppress(gt.NotFoundError):
        run.values.match("model")


@pytest.mark.parametrize("change", [changed_bytes, changed_header])
@pytest.mark.parametrize(
    "name", ["manifest.json", "shards/00000001.safetensors", "shards/constants.safetensors"]
)
def test_a_file_of_a_store(name, change):
    tap = gt.load(model("control flow")).tap(["m", "text", "axes"])
    data = gt.dataset(X, labels=[0, 1, 0, 1], batch_size=2)
    tap.run(data, out="run")

    def resume():
        if name != "shards/00000001.safetensors":
            os.truncate("run/shards/00000000.safetensors", 0)
        tap.run(data, out="run")

    check(f"run/{name}", change, read_store, resume)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("name", "change"),
    [
        *((name, changed_bytes) for name in ("a.npy", "packed.npz", "a.npz", "a.safetensors")),
        ("a.safetensors", changed_header),
    ],
)
def test_a_file_of_arrays(name, change):
    result = gt.extract(model("control flow"), X[:1], ["m", "text"]).selection()
    np.save("a.npy", X[:1, :1])
    np.savez_compressed("packed.npz", x=X[:2, 0, 0], labels=[0, 1])
    result.save("a.npz")
    result.save("a.safetensors")

    def read():
        opened = gt.open(name)
        repr((opened, opened.forward_output, opened.backward_input))

    check(name, change, read, lambda: gt.dataset(name).labels)
