"""Notes as a page shows them."""

from graphtap.render.prose import breakable, prose, short_paths


def test_a_note_loses_its_folders_and_backticks_and_keeps_tensor_names(tmp_path):
    (file := tmp_path / "my photos" / "a.npy").parent.mkdir()
    file.touch()
    note = f"Read {file}, in '{file.parent}'. Try `--select /encoder/<b>` / {tmp_path}."
    assert prose(note).unescape() == (
        f"Read a.npy, in 'my photos'. Try <code>--select /encoder/<b></code> / {tmp_path.name}."
    )
    assert "<b>" not in prose(note)


def test_a_name_wraps_between_its_parts():
    found = breakable("m.onnx /encoder.0/<b>long_name")
    assert found == "m.onnx /encoder.<wbr>0/&lt;b&gt;long_<wbr>name"


def test_files_keep_only_the_folders_that_tell_them_apart():
    assert short_paths("/home/a/x/m.onnx", "/home/b/x/m.onnx") == ["a/x/m.onnx", "b/x/m.onnx"]
    assert short_paths("C:\\a\\m.onnx", "/b/n.onnx") == ["m.onnx", "n.onnx"]
    assert short_paths("/a/m.onnx", "/a/m.onnx") == ["m.onnx", "m.onnx"]
