"""Models whose batch size is fixed, and whose tensors merge the samples with something else."""

import json

import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from numpy.testing import assert_allclose

import graphtap as gt
from graphtap.cli import main
from harness.onnx_models import parse, randn

X, W = randn(7, 3, 4), randn(4, 4, seed=1)
# Samples × heads × tokens × features.
HEADS = (X @ W).reshape(7, 3, 2, 2).transpose(0, 2, 1, 3)


def attention(size, tokens=3):
    """It lays its tensors out as PyTorch's MultiheadAttention does."""
    shapes = {"rows": [-1, 4], "merged": [-1, size * 2, 2], "apart": [size, 2, -1, 2]}
    return parse(
        f"""g (float[{size},{tokens},4] x) => (float y) {{
            t = Transpose <perm = [1, 0, 2]> (x)
            flat = Reshape(t, rows)
            mixed = MatMul(flat, w)
            split = Reshape(mixed, merged)
            heads = Transpose <perm = [1, 0, 2]> (split)
            again = Reshape(heads, apart)
            y = ReduceSumSquare <keepdims = 0> (again) }}""",
        weights={"w": W} | {name: np.array(shape) for name, shape in shapes.items()},
    )


@pytest.mark.parametrize("batch_size", [None, 5])
@pytest.mark.parametrize(("size", "tokens"), [(2, 3), (3, 3), (4, "T")])
def test_merged_samples_are_stored_apart(size, tokens, batch_size):
    tap = gt.load(attention(size, tokens)).tap(["mixed", "heads", "again"], grad="y")
    run = tap.run(gt.dataset(X, batch_size=batch_size), out="run")
    for name, expected in {"mixed": X @ W, "heads": HEADS, "again": HEADS}.items():
        assert_allclose(run.values[name][:], expected, atol=1e-5)
        assert_allclose(run.grads[name][:], 2 * expected, atol=1e-5)


def test_a_reduction_keeps_merged_samples_apart():
    run = gt.load(attention(4)).tap("split", reduce="mean").run(X, out="run")
    assert_allclose(run.values["split"][:], HEADS.mean(2), atol=1e-5)


def test_statistics_leave_out_the_filling():
    onnx.save(attention(4), "m.onnx")
    np.save("x.npy", X)
    done = CliRunner().invoke(main, "extract m.onnx --data x.npy -s heads --json")
    (found,) = json.loads(done.stdout)["tensors"]
    assert (found["mean"], found["std"]) == pytest.approx((HEADS.mean(), HEADS.std()), abs=1e-5)


def test_an_output_with_as_many_tokens_as_samples_is_not_turned_over():
    model = parse(
        """g (float[3,3,4] x) => (float[3,3,4] y) {
            t = Transpose <perm = [1, 0, 2]> (x)
            flat = Reshape(t, rows)
            mixed = MatMul(flat, w)
            y = Reshape(mixed, apart) }""",
        weights={"w": W, "rows": np.array([9, 4]), "apart": np.array([3, 3, 4])},
    )
    assert_allclose(gt.load(model).tap("y").run(X, out="run").values["y"][:], X @ W, atol=1e-5)
