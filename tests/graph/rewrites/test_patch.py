"""Patches, against the same sums in NumPy."""

import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from numpy.testing import assert_allclose

import graphtap as gt
from graphtap.cli import main
from harness.onnx_models import parse, randn, run_plain

X, W, V, P = randn(3, 4), randn(4, 5, seed=1), randn(5, 2, seed=2), randn(3, 5, seed=3)
MODEL = parse(
    "g (float[N,4] x) => (y) { h = MatMul (x, w) r = Tanh (h) y = MatMul (r, v) }",
    weights={"w": W, "v": V},
)
KEEP = np.array([1, 0, 1, 1, 0], np.float32)
CLOSE = {"rtol": 1e-5, "atol": 1e-5}


@pytest.mark.parametrize(
    ("patch", "expected"),
    [
        ({"h": P}, np.tanh(P) @ V),
        ({"r": P[0]}, np.tile(P[0] @ V, (3, 1))),
        ({"r": P[:1]}, np.tile(P[0] @ V, (3, 1))),
        ({"h": 0.5}, np.full((3, 5), np.tanh(0.5)) @ V),
        ({"x": 2 * X}, np.tanh(2 * X @ W) @ V),
        ({"w": -W}, np.tanh(X @ -W) @ V),
        ({"y": P[:, :2]}, P[:, :2]),
        ({"r": gt.ZeroChannels([1, -1])}, (np.tanh(X @ W) * KEEP) @ V),
        ({"h": P, "r": gt.ZeroChannels([1, 4])}, (np.tanh(P) * KEEP) @ V),
    ],
)
def test_what_follows_a_patch_is_computed_from_it(patch, expected):
    model = gt.load(MODEL)
    assert_allclose(model.tap(patch=patch)(X).outputs["y"], expected, **CLOSE)
    assert_allclose(model.tap()(X).outputs["y"], np.tanh(X @ W) @ V, **CLOSE)


def test_a_call_brings_new_values():
    tap = gt.load(MODEL).tap("r", patch={"h": P, "r": gt.ZeroChannels([0])})
    result = tap(X, patch={"h": 2 * P, "r": gt.ZeroChannels([1, 4])})
    assert_allclose(result.values["r"], np.tanh(2 * P) * KEEP, **CLOSE)


def test_gradients_reach_a_patch_and_pass_only_through_the_channels_that_are_kept():
    result = gt.extract(MODEL, X, grad="y", grad_parameters="*", patch={"h": P})
    assert_allclose(result.grads["h"], (1 - np.tanh(P) ** 2) * V.sum(1), **CLOSE)
    assert not result.grads["x"].any()
    assert not result.grads["w"].any()
    result = gt.extract(MODEL, X, grad="y", patch={"r": gt.ZeroChannels([1, 4])})
    at_h = (1 - np.tanh(X @ W) ** 2) * V.sum(1) * KEEP
    assert_allclose(result.grads["x"], at_h @ W.T, **CLOSE)


@pytest.mark.parametrize(("tensor", "axis"), [("c", 1), ("y", 3)])
def test_channels_are_found_in_either_layout(tensor, axis):
    text = "g (float[N,3,3,3] x) => (y) { c = Conv (x, k) y = Transpose <perm = [0, 2, 3, 1]> (c) }"
    proto, x = parse(text, weights={"k": randn(3, 3, 1, 1)}), randn(3, 3, 3, 3)
    expected = gt.extract(proto, x).values[tensor].copy()
    np.moveaxis(expected, axis, 0)[2] = 0
    found = gt.extract(proto, x, patch={tensor: gt.ZeroChannels([2])}).values[tensor]
    assert_allclose(found, expected, **CLOSE)


def test_channels_are_found_after_an_input_was_patched():
    proto, x = parse("g (float[N,T,3] x) => (y) { r = Neg (x) y = Neg (r) }"), randn(2, 4, 3)
    patch = {"x": x[0, 0], "r": gt.ZeroChannels([1])}
    expected = np.broadcast_to(x[0, 0] * [1, 0, 1], x.shape)
    assert_allclose(gt.extract(proto, x, patch=patch).outputs["y"], expected, **CLOSE)


def test_a_tensor_in_a_branch_is_patched():
    proto = parse(
        """g (float[3,5] x, bool c) => (y) { y = If (c) <
            then_branch = t () => (float[3,5] a) { inner = Neg (x) a = Exp (inner) },
            else_branch = e () => (float[3,5] b) { b = Abs (x) }> }"""
    )
    result = gt.extract(proto, {"x": P, "c": True}, patch={"inner": P / 2})
    assert_allclose(result.outputs["y"], np.exp(P / 2), **CLOSE)


@pytest.mark.parametrize(
    ("patch", "words"),
    [
        ({"h": X}, r"shape \[3, 4\], but the tensor has \[3, 5\]"),
        ({"h": gt.ZeroChannels([5])}, "no channel 5"),
        ({"hh": P}, "hh"),
        ({"h": "text"}, "string"),
    ],
)
def test_a_patch_that_does_not_fit_is_refused(patch, words):
    with pytest.raises(gt.GraphtapError, match=words):
        gt.extract(MODEL, X, patch=patch)


def test_the_command_patches_from_a_file_and_zeroes_channels(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(MODEL, "m.onnx")
    np.save("x.npy", X)
    np.save("p.npy", P)
    arguments = "extract m.onnx -i x.npy --patch h=p.npy --patch r=zero:1,4 --grad y -o out.npz"
    assert CliRunner().invoke(main, arguments.split()).exit_code == 0
    result = gt.open("out.npz")
    assert_allclose(result.values["y"], (np.tanh(P) * KEEP) @ V, **CLOSE)
    assert_allclose(result.grads["h"], (1 - np.tanh(P) ** 2) * V.sum(1) * KEEP, **CLOSE)


def test_a_saved_tap_takes_the_patch_as_an_input(tmp_path):
    gt.load(MODEL).tap("y", patch={"h": P}).save(tmp_path / "tap.onnx")
    found = run_plain(tmp_path / "tap.onnx", {"patch:h": P})["y"]
    assert_allclose(found, np.tanh(P) @ V, **CLOSE)
