"""Odd but sound files load, and bad ones get an error that names the file and the cause."""

import io
import pickle
import zipfile

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose
from onnx import helper, numpy_helper

import graphtap as gt
from graphtap.formats.onnx import writing
from harness.onnx_models import parse, randn, run_plain

X, W = randn(2, 32), randn(32, 32, seed=1)


def dense(opset=18):
    return parse(
        "g (float[N,32] x) => (float[N,32] y) { h = MatMul (x, w) y = Relu (h) }", opset, {"w": W}
    )


def works(source):
    assert_allclose(gt.extract(source, X).values["h"], X @ W, atol=1e-5)


def zipped(name):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        archive.writestr(name, "{}")
    return content.getvalue()


WHOLE = dense().SerializeToString()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "does not exist"),
        (b"", "is empty"),
        (WHOLE[: len(WHOLE) // 2], "truncated"),
        (WHOLE[:2], "truncated"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n", "Git LFS pointer"),
        (zipped("archive/data.pkl"), "PyTorch"),
        (pickle.dumps({"a": 1}), "pickles are never loaded"),
        (zipped("metadata.json"), "Keras"),
        (b"\x89HDF\r\n\x1a\n" + bytes(40), "Keras"),
        (b"<!DOCTYPE html><html>", "web page"),
        (dense(99).SerializeToString(), r"uses opset 99.*stops at opset \d+"),
    ],
    ids=lambda item: item if isinstance(item, str) else "",
)
def test_bad_files(content, cause, tmp_path):
    path = tmp_path / "bad.onnx"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(gt.ModelError, match=f"bad.onnx.*{cause}"):
        gt.extract(path, X)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("y = Relu (ghost)", "reads 'ghost', which nothing produces"),
        ("a = Add (x, y)  y = Relu (a)", "cycle"),
        ("a = Relu (x)", "nothing produces its output 'y'"),
        ("y = Relu (x)  y = Neg (x)", "malformed"),
        ("y = Nonsense (x)", "Nonsense.*--custom-ops"),
        (
            'y = local.F (x) } <domain: "local", opset_import: ["local": 1]> '
            "F (a) => (b) { b = local.F (a)",
            "call themselves",
        ),
    ],
)
def test_malformed_graphs(body, cause):
    with pytest.raises(gt.ModelError, match=cause):
        gt.extract(parse(f"g (float[N,32] x) => (float[] y) {{ {body} }}", local=1), X)


def test_functions_that_expand_without_end_are_refused():
    header = '<domain: "f", opset_import: ["": 18, "f": 1]>'
    functions = [
        f"{header} F{i} (a) => (c) {{ b = f.F{i + 1} (a) c = f.F{i + 1} (b) }}" for i in range(40)
    ]
    text = f"g (float[N] x) => (float[] y) {{ y = f.F0 (x) }} {' '.join(functions)}"
    with pytest.raises(gt.ModelError, match="expand to more than"):
        gt.load(parse(f"{text} {header} F40 (a) => (b) {{ b = Neg (a) }}", f=1))


@pytest.mark.parametrize("seed", range(300))
def test_a_damaged_file_runs_or_is_refused_cleanly(seed):
    from tests.graph.rewrites.test_expose import FUNCTIONS, NESTED

    random = np.random.default_rng(seed)
    proto = [parse(NESTED), parse(FUNCTIONS, local=1)][seed % 2]
    content = bytearray(proto.SerializeToString())
    content[random.integers(len(content))] = random.choice([0, 1, 2, 7, 97, 120, 200])
    try:
        model = gt.load(bytes(content))
        assert "model" in model.layers
        model.tap()
    except gt.GraphtapError as error:
        assert "the model" in str(error)


def test_old_and_new_ir_versions_stale_shapes_and_sparse_weights():
    for version in (3, 99):
        model = dense(7)
        model.ir_version = version
        model.graph.input.append(helper.make_tensor_value_info("w", 1, [32, 32]))
        model.graph.value_info.append(helper.make_tensor_value_info("h", 7, [1, 99]))
        works(model)
    model = dense()
    parts = numpy_helper.from_array(W.ravel(), "w"), numpy_helper.from_array(np.arange(W.size))
    model.graph.ClearField("initializer")
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, W.shape))
    works(model)


def test_a_stale_shape_does_not_reach_the_optimiser():
    model = parse("g (float[N,32] x) => (float[1,32] y, int64[2] s) { y = Relu (x) s = Shape (y) }")
    assert gt.extract(model, X).values["s"].tolist() == [2, 32]


def external(folder, location="weights.bin"):
    folder.mkdir(parents=True, exist_ok=True)
    model = dense()
    onnx.external_data_helper.set_external_data(model.graph.initializer[0], location)
    model.graph.initializer[0].ClearField("raw_data")
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return folder / "model.onnx"


def test_external_weights_also_behind_a_caches_links(tmp_path):
    real = external(tmp_path / "blobs")
    (tmp_path / "blobs" / "abc123").write_bytes(W.tobytes())
    snapshot = tmp_path / "snapshots" / "main" / "onnx"
    snapshot.mkdir(parents=True)
    (snapshot / "model.onnx").symlink_to("../../../blobs/model.onnx")
    (snapshot / "weights.bin").symlink_to("../../../blobs/abc123")
    (tmp_path / "shortcut.onnx").symlink_to(snapshot / "model.onnx")
    for path in (snapshot / "model.onnx", tmp_path / "shortcut.onnx"):
        works(path)
    (tmp_path / "blobs" / "weights.bin").hardlink_to(tmp_path / "blobs" / "abc123")
    works(real)
    assert np.array_equal(gt.load(real).parameters.get_value(), W)


@pytest.mark.parametrize(
    ("location", "cause"),
    [
        ("weights.bin", "'weights.bin', which is missing"),
        ("short.bin", "truncated"),
        ("../outside.bin", "leaves the model's folder"),
        ("sub/../../outside.bin", "leaves the model's folder"),
        ("{}/outside.bin", "leaves the model's folder"),
        ("link.bin", "leaves the model's folder"),
    ],
)
def test_bad_external_weights(location, cause, tmp_path):
    path = external(tmp_path / "model", location.format(tmp_path))
    (tmp_path / "outside.bin").write_bytes(W.tobytes())
    (path.parent / "short.bin").write_bytes(W.tobytes()[:100])
    (path.parent / "link.bin").symlink_to(tmp_path / "outside.bin")
    with pytest.raises(gt.ModelError, match=cause):
        gt.load(path)


@pytest.mark.parametrize("limit", [10**9, 100], ids=["one file", "past the limit"])
def test_a_saved_tap_stands_alone_and_never_replaces_its_source(limit, tmp_path, monkeypatch):
    monkeypatch.setattr(writing, "INLINE_LIMIT", limit)
    works(dense())
    path = external(tmp_path / "source")
    (path.parent / "weights.bin").write_bytes(W.tobytes())
    tap = gt.load(path).tap()
    for source in (path, path.parent / "weights.bin"):
        with pytest.raises(gt.InputError, match="would overwrite"):
            tap.save(source)
    tap.save(tmp_path / "tapped.onnx")
    assert (tmp_path / "tapped.onnx.data").exists() == (limit == 100)
    assert_allclose(run_plain(tmp_path / "tapped.onnx", {"x": X})["h"], X @ W, atol=1e-5)


def test_what_a_loop_carries_may_outgrow_its_declared_shape():
    model = parse("""g (float[2] x, int64 n) => (float[?] y) { y = Loop (n, , x) <
        body = b (int64 i, bool go, float[2] s) => (bool on, float[?] twice) {
            on = Identity (go)  size = Shape (s)  twice = Concat <axis = 0> (s, s) }> }""")
    assert gt.extract(model, {"x": randn(2), "n": 3}).values["size"].tolist() == [[2], [4], [8]]


@pytest.mark.parametrize("suffix", ["", ".onnx", "-symbol.json", ".params"])
def test_a_path_that_the_system_refuses_is_an_error(suffix, tmp_path):
    path = tmp_path / ("n" * 300 + suffix)
    with pytest.raises(gt.ModelError, match="cannot be read"):
        gt.load(path)
    with pytest.raises(gt.InputError, match="cannot write"):
        gt.extract(dense(), X).save(f"{path}.npz")


def test_an_opset_that_the_installed_onnx_lacks_gets_a_note(monkeypatch):
    model = parse("g (float[2] x) => (float[2] y) { y = Neg(x) }", 21)
    assert not gt.extract(model, np.ones(2)).notes
    monkeypatch.setattr(onnx.defs, "onnx_opset_version", lambda: 20)
    (note,) = gt.extract(model, np.ones(2)).notes
    assert f"opset 21, and onnx {onnx.__version__} stops at 20" in note
