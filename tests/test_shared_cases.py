"""The hard cases that are kept beside the checkout, with values computed in NumPy."""

import json
import zipfile
from pathlib import Path

import numpy as np
import pytest

import graphtap as gt

CASES = Path(__file__).resolve().parents[2] / "shared" / "onnx-cases"
pytestmark = pytest.mark.skipif(not CASES.is_dir(), reason="../shared/onnx-cases is absent")


def read(path):
    with zipfile.ZipFile(path) as archive:
        return {n[:-4]: np.lib.format.read_array(archive.open(n)) for n in archive.namelist()}


def lookup(values, key):
    name, _, part = key.partition("#")
    if part == "keys":
        return np.array(list(values[name][0]))
    if part == "values":
        return np.array([list(row.values()) for row in values[name]])
    return values[name][int(part)] if part else values[name]


@pytest.mark.parametrize("suffix", [None, ".npz", ".safetensors"])
@pytest.mark.parametrize("folder", sorted(CASES.glob("*/")), ids=lambda path: path.name)
def test_case_gives_its_expected_values(folder, suffix, tmp_path):
    case = json.loads((folder / "case.json").read_text())
    if folder.name == "opset_too_new":
        with pytest.raises(gt.ModelError, match="uses opset 99"):
            gt.extract(folder / "model.onnx", read(folder / "inputs.npz"))
        return
    result = gt.extract(folder / "model.onnx", read(folder / "inputs.npz"))
    if suffix:
        result.save(tmp_path / f"result{suffix}")
        result = gt.open(tmp_path / f"result{suffix}")
    assert not set(case.get("absent", ())) & set(result.values)
    for key, expected in read(folder / "expected.npz").items():
        found = lookup(result.values, key)
        assert found.shape == expected.shape, key
        if key in case.get("dtypes", {}):
            assert found.dtype.name == case["dtypes"][key]
        if expected.dtype.kind == "f":
            atol = case.get("atol", 1e-6)
            np.testing.assert_allclose(found.astype(float), expected, rtol=1e-5, atol=atol)
        else:
            assert found.tolist() == expected.tolist(), key
