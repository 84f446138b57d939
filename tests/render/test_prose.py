"""Notes as a page shows them."""

from graphtap.render.prose import breakable, prose


def test_a_note_loses_its_folders_and_backticks_and_keeps_tensor_names(tmp_path):
    (file := tmp_path / "my photos" / "a.npy").parent.mkdir()
    file.touch()
    note = f"Read {file}, in '{file.parent}'. Try `--select /encoder/<b>` / {tmp_path}."
    assert prose(note).unescape() == (
        f"Read a.npy, in 'my photos'. Try <code>--select /encoder/<b></code> / {tmp_path.name}."
    )
    assert "<b>" not in prose(note)


def test_a_name_wraps_between_its_parts():
    assert breakable("/a.0/<b>c_d") == "/a.<wbr>0/&lt;b&gt;c_<wbr>d"
