"""Inputs as the command line spells them."""

import numpy as np
import pytest

import graphtap as gt
from graphtap.inputs.image_recipe import Recipe
from graphtap.inputs.input_files import read_inputs
from harness.onnx_models import parse


def read(shape, *arguments):
    model = gt.load(parse(f"g (string{shape} s) => (string{shape} y) {{ y = Identity (s) }}"))
    given = read_inputs(model.source, arguments, ["s"], Recipe, {})
    return model.tap()(given.inputs).outputs["y"].tolist()


@pytest.mark.parametrize(
    ("shape", "texts", "expected"),
    [
        ("[N]", ["a = b, or 猫"], ["a = b, or 猫"]),
        ("[N]", ["12", ""], ["12", ""]),
        ("", ["long " * 100], "long " * 100),
        ("[N,1]", ["a", "b"], [["a"], ["b"]]),
        ("[1,T]", ["a", "b"], [["a", "b"]]),
        ("[N,2]", ["a", "b"], [["a", "b"]]),
    ],
)
def test_a_string_input_takes_text(shape, texts, expected):
    assert read(shape, *(f"s={text}" for text in texts)) == expected


def test_a_string_input_still_takes_a_file_of_arrays(tmp_path):
    np.save(tmp_path / "s.npy", np.array(["a", "b"]))
    assert read("[N]", f"s={tmp_path / 's.npy'}") == ["a", "b"]
    with pytest.raises(gt.InputError, match=r"missing\.npy"):
        read("[N]", "s=missing.npy")
