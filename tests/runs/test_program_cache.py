"""A tap that is asked for again shares its program, but never when that could be stale."""

import gc
import weakref

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import graphtap as gt
from graphtap.autodiff import registry
from graphtap.runs import program_cache
from harness.onnx_models import parse, randn

X, W = randn(2, 64), randn(64, 64)


def proto(w=W):
    body = "h = MatMul(x, w) y = Tanh(h)"
    return parse(f"g (float[N,64] x) => (float[N,64] y) {{ {body} }}", 17, {"w": w})


@pytest.fixture(autouse=True)
def built_in_rules_only(monkeypatch):
    for key in [key for key, rule in registry.RULES.items() if not rule.built_in]:
        monkeypatch.delitem(registry.RULES, key)


def test_an_equal_tap_is_not_compiled_again():
    model = gt.load(proto())
    first, second = (model.tap("h", grad="y[:, 0] - y[:, 1]") for _ in range(2))
    assert first.runner.program is second.runner.program
    assert model.tap("h", grad="y[:, 0] - y[:, 2]").runner.program is not first.runner.program


def test_each_tap_has_its_own_arrays():
    model, scale = gt.load(proto()), np.ones(64, np.float32)
    for factor in (1, 2):
        scale *= factor
        assert_allclose(model.tap({"z": model["h"] * scale})(X).values["z"], X @ W * scale, 1e-4)
    for value in (0.5, 1.5):
        found = model.tap([], patch={"h": np.full((2, 64), value, np.float32)})(X)
        assert_allclose(found.outputs["y"], np.tanh(value), 1e-5)
    for factor in (2, 3):
        found = model.tap("h", reduce=lambda t: t.sum(axis=1) * factor)(X)  # noqa: B023
        assert_allclose(found.values["h"], (X @ W).sum(1) * factor, 1e-4)


def test_a_new_gradient_rule_counts(monkeypatch):
    model = gt.load(proto())
    model.tap("h", grad="y")
    monkeypatch.setitem(registry.RULES, ("", "Tanh"), registry.RULES["", "Tanh"])
    gt.rule("Tanh")(lambda op, grad: grad * 3)
    assert_array_equal(model.tap("h", grad="y")(X).grads["h"], 3)


def test_changed_external_weights_count(tmp_path):
    onnx.save(proto(), "m.onnx", save_as_external_data=True, location="m.data")
    model = gt.load("m.onnx")
    model.tap("h")(X)
    (tmp_path / "new").write_bytes((2 * W).tobytes())
    (tmp_path / "new").replace("m.data")
    assert_allclose(model.tap("h")(X).values["h"], X @ W * 2, 1e-4)


def test_seeded_random_numbers_start_again():
    body = "n = RandomUniformLike <seed = 1.0> (x) y = Add(x, n)"
    model = gt.load(parse(f"g (float[N,64] x) => (float[N,64] y) {{ {body} }}"))
    assert_array_equal(*(model.tap("n")(X).values["n"] for _ in range(2)))


def test_only_a_few_small_programs_are_kept(monkeypatch):
    monkeypatch.setattr(program_cache, "_MOST_BYTES", 10**5)
    model = gt.load(proto())
    programs = [weakref.ref(model.tap(name).runner.program) for name in ("x", "h", "y")]
    model.tap("y")(randn(1000, 64))
    gc.collect()
    assert [program() is not None for program in programs] == [False, True, False]
