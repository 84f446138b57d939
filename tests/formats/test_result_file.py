from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

import graphtap as gt
from harness.onnx_models import randn

SAMPLES = Path(__file__).parent / "samples"
X = np.arange(6, dtype=np.float32).reshape(2, 3)
VALUES = {
    **dict.fromkeys(
        [
            "file",
            "allow_pickle",
            "k",
            "k.npy",
            "__metadata__",
            "../up",
            "/a//b",
            "a\0b",
            "grad:k",
            "seq#0",
        ],
        X,
    ),
    "strided": X.T,
    "scalar": np.array(2**60 + 1),
    "empty": np.zeros((2, 0)),
    "flags": X > 2,
    "complex": X * (1 + 2j),
    "text": np.array([["ü", ""], ["a b", "=1"]], object),
    "nul": np.array(["end\0"], object),
    **{name: X.astype(getattr(ml_dtypes, name)) for name in ("bfloat16", "float8_e4m3fn", "int4")},
    "seq": [X, None, [X[0], X[:1]], []],
    "maps": [{"a": 0.25, "b": 0.75}, {"a": 1.0, "b": 0.0}],
    "map": {3: 0.5},
    "none": None,
}
formats = pytest.mark.parametrize("suffix", [".npz", ".safetensors"])


def equal(a, b):
    if isinstance(b, np.ndarray):
        return (a.dtype, a.shape, a.tolist()) == (b.dtype, b.shape, b.tolist())
    if isinstance(b, list):
        return isinstance(a, list) and len(a) == len(b) and all(map(equal, a, b))
    return a == b


def example():
    return gt.Result(VALUES, {"k": -X}, {"k": X, "y": X + 1}, notes=["a note"], loss=X[0])


def check(result):
    assert list(result.values) == list(VALUES)
    assert [name for name in VALUES if not equal(result.values[name], VALUES[name])] == []
    assert equal(dict(result.grads).pop("k"), -X)
    assert equal(list(result.outputs.values()), [X, X + 1])
    assert result.notes == ["a note"] and equal(result.loss, X[0])


@formats
def test_everything_comes_back_equal(suffix, tmp_path):
    example().save(tmp_path / f"r{suffix}")
    check(gt.open(tmp_path / f"r{suffix}"))
    assert [path.name for path in tmp_path.iterdir()] == [f"r{suffix}"]


@formats
def test_format_version_1_still_opens(suffix):
    check(gt.open(SAMPLES / f"result-v1{suffix}"))


@formats
@pytest.mark.parametrize("count", [2, 5000])
def test_other_tools_read_the_file_by_tensor_name(suffix, count, tmp_path):
    path, values = (
        tmp_path / f"r{suffix}",
        {f"/layer.{i}/Add_output_0": X.T + i for i in range(count)},
    )
    gt.Result(values, {"/layer.0/Add_output_0": X}).save(path)
    found = np.load(path) if suffix == ".npz" else safetensors.numpy.load_file(path)
    assert set(found) - {"graphtap.json"} == {*values, "grad:/layer.0/Add_output_0"}
    assert equal(found["/layer.1/Add_output_0"], X.T + 1)
    assert list(gt.open(path).values) == list(values)


@formats
def test_layer_views_survive(suffix, tmp_path):
    result = gt.extract(
        SAMPLES.parents[2] / "models" / "cnn.onnx", randn(1, 3, 32, 32), grad="logits"
    )
    result.save(tmp_path / f"r{suffix}")
    opened = gt.open(tmp_path / f"r{suffix}")
    for view in ("forward_input", "forward_output", "backward_input", "backward_output"):
        assert equal(getattr(opened, view).get_list(), getattr(result, view).get_list())


def test_files_of_other_tools_open(tmp_path):
    np.savez_compressed(tmp_path / "a.npz", **{"h": X, "grad:h": -X})
    opened = gt.open(tmp_path / "a.npz")
    assert equal(opened.values["h"], X) and equal(opened.grads["h"], -X)
    narrow = {name: X.astype(getattr(ml_dtypes, name)) for name in ("bfloat16", "float8_e4m3fn")}
    safetensors.numpy.save_file(narrow, tmp_path / "b.safetensors")
    assert all(equal(gt.open(tmp_path / "b.safetensors").values[k], v) for k, v in narrow.items())


@formats
def test_damage_and_newer_versions_are_named(suffix, tmp_path):
    content = (SAMPLES / f"result-v1{suffix}").read_bytes()
    path = tmp_path / f"r{suffix}"
    for changed, cause in [
        (content[: len(content) // 2], "truncated"),
        (content.replace(b'":1,', b'":9,', 1), "format version 9"),
    ]:
        path.write_bytes(changed)
        with pytest.raises(gt.InputError, match=cause):
            gt.open(path)


def test_pickles_and_false_sizes_are_refused(tmp_path):
    np.save(tmp_path / "objects.npy", np.array([{}], object))
    with pytest.raises(gt.InputError, match="pickles are never loaded"):
        gt.open(tmp_path / "objects.npy")
    with (tmp_path / "huge.npy").open("wb") as file:
        header = {"descr": "<f4", "fortran_order": False, "shape": (10**12,)}
        np.lib.format.write_array_header_1_0(file, header)
    with pytest.raises(gt.InputError, match=r"declares 4\.0 TB"):
        gt.open(tmp_path / "huge.npy")


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path, monkeypatch):
    def full_disk(*args, **kwargs):
        raise OSError(28, "No space left on device")

    (tmp_path / "r.npz").write_bytes(b"old")
    monkeypatch.setattr(np.lib.format, "write_array", full_disk)
    with pytest.raises(gt.GraphtapError, match="No space left"):
        example().save(tmp_path / "r.npz")
    assert {p.name: p.read_bytes() for p in tmp_path.iterdir()} == {"r.npz": b"old"}
