import json
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

import graphtap as gt
from graphtap.formats import array_file
from harness.onnx_models import parse, randn, run_plain
from tests.runs.helpers import CNN, X, Y, batches, photos, save_image, text_model


def inputs_of(tap, data, name="image"):
    return np.concatenate([batch.inputs[name] for batch in batches(tap, data)])


WRITERS = {
    "a.npy": lambda path: np.save(path, X),
    "fortran.npy": lambda path: np.save(path, np.asfortranarray(X)),
    "a.npz": lambda path: np.savez(path, image=X, labels=Y),
    "packed.npz": lambda path: np.savez_compressed(path, pixels=X, labels=Y),
    "a.safetensors": lambda path: safetensors.numpy.save_file({"image": X, "labels": Y}, path),
}


@pytest.mark.parametrize("small", [0, array_file.SMALL], ids=["mapped", "read"])
@pytest.mark.parametrize("name", WRITERS)
def test_array_files_give_every_row_once(tap, monkeypatch, name, small):
    monkeypatch.setattr(array_file, "SMALL", small)
    WRITERS[name](name)
    data = gt.dataset(name, batch_size=4)
    assert_array_equal(inputs_of(tap, data), X)
    assert_array_equal(data.labels, None if name.endswith(".npy") else Y)


def test_dicts_feed_several_inputs_and_share_a_setting():
    model = parse(
        "g (float[N,2] a, float[N,2] b, float s) => (float[N,2] y) { d = Sub(a, b) y = Mul(d, s) }"
    )
    a, b = randn(5, 2), randn(5, 2, seed=1)
    data = gt.dataset({"b": b, "a": a, "s": 3.0, "ids": list("vwxyz")}, batch_size=2)
    run = gt.load(model).tap("y").run(data, out="run")
    assert_allclose(run.values["y"], (a - b) * 3, rtol=1e-6)
    assert run.ids == list("vwxyz")


def test_grey_samples_gain_their_channel_axis_and_others_are_refused():
    grey = parse("g (float[N,1,H,W] x) => (float[N,1,H,W] y) { y = Neg(x) }")
    x = randn(3, 4, 5)
    assert_array_equal(gt.load(grey).tap("y").run(x, out="run").values["y"], -x[:, None])
    tokens = parse("g (float[N,T,4] x) => (float[N,T,4] y) { y = Neg(x) }")
    with pytest.raises(gt.InputError, match="too few axes"):
        gt.load(tokens).tap("y").run(randn(3, 4))


@pytest.mark.parametrize("batch_size", [None, 1, 3, 5, 20])
@pytest.mark.parametrize("fixed", [1, 4])
def test_a_fixed_batch_drops_and_repeats_nothing(fixed, batch_size):
    w, x = randn(2, 3, seed=1), randn(10, 2)
    model = parse(
        f"g (float[{fixed},2] x) => (float[{fixed},3] y) {{ y = MatMul(x, w) t = Transpose(y) }}",
        weights={"w": w},
    )
    tap = gt.load(model).tap(["y", "t"], grad="y", grad_parameters="*")
    run = tap.run(gt.dataset(x, batch_size=batch_size), out="run")
    assert run.ids == list(range(10))
    assert_allclose(run.values["y"], x @ w, atol=1e-6)
    assert_allclose(run.values["t"], x @ w, atol=1e-6)
    assert_allclose(np.sum(run.grads["w"], 0), x.T @ np.ones((10, 3)), atol=1e-5)


@pytest.mark.parametrize(
    "item",
    [
        lambda x, y: (x, y),
        lambda x, y: [x, y, [f"s{n}" for n in y]],
        lambda x, y: {"image": x, "labels": y},
        lambda x, y: ({"image": x}, y),
    ],
)
def test_any_iterable_of_batches(tap, item):
    run = tap.run((item(X[i : i + 4], Y[i : i + 4]) for i in (0, 4, 8)), out="run")
    assert_array_equal(run.values["image"], X)
    assert_array_equal(run.labels, Y)
    assert run.complete


@pytest.mark.parametrize("y", [Y, Y.tolist(), randn(11, 5), -X, randn(11, 2, 2, 2, 2)])
@pytest.mark.parametrize("x", [X, {"image": X}], ids=["array", "dict"])
def test_a_tuple_is_samples_and_labels_whatever_their_ranks(tap, x, y):
    run = tap.run((x, y), out="run")
    assert_array_equal(run.labels, y)
    assert_array_equal(run.values["image"], X)


def test_a_tuple_takes_texts_and_files_too():
    paths, _ = photos(2)
    for samples in (paths, ["one", "two"], np.array(["one", "two"])):
        data = gt.dataset((samples, ["b", "a"]))
        assert (len(data), data.labels.tolist(), data.classes) == (2, [1, 0], ("a", "b"))


def test_two_batches_come_as_a_list(tap):
    assert_array_equal(inputs_of(tap, [X[:3], X[3:6]]), X[:6])
    assert_array_equal(inputs_of(tap, ((X[:3], Y[:3]), (X[3:6], Y[3:6]))), X[:6])
    assert "give a list" in gt.dataset((X[:3], X[3:6])).notes[0]
    with pytest.raises(gt.InputError, match=r"3 samples, and 4 labels.*give a list"):
        gt.dataset((X[:3], X[3:7]))


def test_an_iterable_of_paths_is_told_to_be_a_list(tap):
    photos()
    with pytest.raises(gt.InputError, match="as a list"):
        tap.run(Path("photos").rglob("*.png"))


def test_a_torch_data_loader(tap):
    torch = pytest.importorskip("torch")
    pairs = torch.utils.data.TensorDataset(torch.from_numpy(X), torch.from_numpy(Y))
    run = tap.run(torch.utils.data.DataLoader(pairs, batch_size=4), out="run")
    assert_allclose(run.values["logits"], run_plain(CNN, {"image": X})["logits"], atol=1e-5)
    assert_array_equal(run.labels, Y)


def test_subfolders_are_classes_and_stray_files_are_left_out(tap):
    paths, pixels = photos()
    Path(paths[0]).rename(first := paths[0].replace(".png", ".PNG"))
    for stray in (".DS_Store", "cat/._01.png", "dog/Thumbs.db", "__MACOSX/a.png", ".git/b.png"):
        Path("photos", stray).parent.mkdir(exist_ok=True)
        Path("photos", stray).write_text("junk")
    Path("photos/notes.txt").write_text("hello")
    data = gt.dataset("photos", batch_size=4)
    assert (list(data.ids), data.classes) == ([first, *paths[1:]], ("cat", "dog"))
    assert data.labels.tolist() == [0, 0, 0, 1, 1, 1]
    assert_allclose(inputs_of(tap, data), pixels, atol=1e-6)
    assert any("notes.txt" in note for note in data.notes)


def test_images_as_they_are_really_saved(tap):
    Path("p").mkdir()
    orange, size = (255, 128, 0), (32, 32)
    palette = Image.new("P", size, 1)
    palette.putpalette([0, 0, 0, *orange])
    cases = {
        "alpha.png": (Image.new("RGBA", size, (0, 0, 0, 0)), (255, 255, 255)),
        "cmyk.JPG": (Image.new("RGB", size, orange).convert("CMYK"), orange),
        "deep.png": (Image.fromarray(np.full(size, 257 * 100, np.uint16)), (100, 100, 100)),
        "grey.tif": (Image.new("L", (50, 20), 70), (70, 70, 70)),
        "palette.gif": (palette, orange),
    }
    for name, (image, _) in cases.items():
        image.save(f"p/{name}")
    upright, exif = np.random.default_rng(0).integers(0, 256, (32, 32, 3)), Image.Exif()
    exif[0x0112] = 6
    save_image("p/turned.png", np.rot90(upright), exif=exif)
    found = inputs_of(tap, "p").transpose(0, 2, 3, 1) * 255
    assert_allclose(found[:-1, 5, 5], [colour for _, colour in cases.values()], atol=2)
    assert_allclose(found[-1], upright, atol=1e-3)


def test_a_photo_with_a_malformed_tag_is_still_turned_upright(tap):
    upright, exif = np.random.default_rng(0).integers(0, 256, (32, 32, 3)), Image.Exif()
    exif[0x0112], exif[0x0131] = 6, "abc"
    # The software's name becomes the resolution, which must be a number.
    save_image("p/a.png", np.rot90(upright), exif=exif.tobytes().replace(b"\1\x31", b"\1\x1a"))
    assert_allclose(inputs_of(tap, "p")[0].transpose(1, 2, 0) * 255, upright, atol=1e-3)


def test_images_of_several_sizes_run_one_by_one():
    model = parse("g (float[N,3,H,W] x) => (float[N,3,H,W] y) { y = Neg(x) }")
    for name, shape in {"a": (4, 6, 3), "b": (5, 3, 3)}.items():
        save_image(f"p/{name}.png", np.full(shape, 51))
    tap = gt.load(model).tap(grad="y")
    run = tap.run("p", out="run")
    assert run.values["y"].shape == (2, 3, None, None)
    assert_allclose(run.values["y"][1], np.full((3, 5, 3), -0.2), rtol=1e-6)
    assert_array_equal(run.grads["x"][0], -np.ones((3, 4, 6)))


def test_a_function_prepares_each_image(tap):
    _, pixels = photos()
    data = gt.dataset("photos", preprocess=lambda image: np.moveaxis(np.float32(image), 2, 0))
    assert_allclose(inputs_of(tap, data), pixels * 255, atol=1e-4)


MANIFESTS = {
    "plain.csv": "path,label\nphotos/cat/00.png,a\nphotos/dog/01.png,b\n",
    "excel.csv": "\ufeffPath;Label\r\nphotos\\cat\\00.png;a\r\n;\r\n\r\nphotos\\dog\\01.png;b\r\n",
    "title.csv": "My image list, 2024\n\nFile Name,CLASS\nphotos/cat/00.png,a\nphotos/dog/01.png,b",
    "case.csv": "label, path\na, PHOTOS/Cat/00.PNG\nb, photos/dog/01.png \n",
    "sep.csv": "sep=;\npath;label\nphotos/cat/00.png;a\nphotos/dog/01.png;b\n",
    "fenced.csv": "```csv\npath,label\nphotos/cat/00.png,a\nSET/photos/dog/01.png,b\n```\n",
    "bare.csv": "photos/cat/00.png,a\nphotos/dog/01.png,b\n",
    "joined.csv": "path,label\nphotos/cat/00.png,a\npath,label\nphotos/dog/01.png,b\n",
    "tabs.TSV": "image\tlabel\nphotos/cat/00.png\ta\nphotos/dog/01.png\tb\n",
    "lines.jsonl": '{"Path": "photos/cat/00.png", "label": "a"}\r\n\r\n'
    '{"label": "b", "path": "photos\\\\dog\\\\01.png"}',
}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("name", MANIFESTS)
def test_manifests_as_they_are_really_saved(name, encoding):
    paths, _ = photos(2, "set/photos")
    Path("set", name).write_bytes(MANIFESTS[name].encode(encoding))
    data = gt.dataset(f"set/{name}")
    assert (list(data.ids), data.labels.tolist(), data.classes) == (paths, [0, 1], ("a", "b"))


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["3", "1.0", ""], [3, 1, -100]),
        (["1,5", "-2,25", "NA"], [1.5, -2.25, np.nan]),
        (["TRUE", "false", "True"], [1, 0, 1]),
        (["dog", " cat ", "dog"], [1, 0, 1]),
        (["dog", "Dog", "DOG\0", "cat"], [1, 1, 1, 0]),
        (["caf\u00e9", "cafe\u0301", "tea"], [0, 0, 1]),
        (["a", "A", "b"], [1, 0, 2]),
        (["\N{FULLWIDTH DIGIT THREE}", "1"], [3, 1]),
        (["1.200", "3.000"], [1.2, 3]),
        (["1.200", "3"], "can be read in two ways"),
        (["1", "2", "thre"], "line 4: the label 'thre' is not a number"),
        (["1,234", "2,000", "1"], "can be read in two ways"),
    ],
)
def test_labels_are_numbers_or_names_and_never_a_guess(cells, expected):
    Path("m.csv").write_text(
        "path;label\n" + "".join(f"{i}.png;{c}\n" for i, c in enumerate(cells)), "utf-8"
    )
    if isinstance(expected, str):
        with pytest.raises(gt.InputError, match=expected):
            gt.dataset("m.csv")
    else:
        assert_array_equal(gt.dataset("m.csv").labels, expected)


def test_a_table_of_labels_is_matched_by_file_name():
    photos(4)
    Path("y.csv").write_text("id,score\n03,7\n00,4\n02,6\n01,5\n")
    assert gt.dataset("photos", labels="y.csv").labels.tolist() == [4, 5, 6, 7]


@pytest.mark.parametrize(
    ("grey", "expected"), [([0, 255], [0, 1]), ([2, 255], [2, -100]), ([0, 3], [0, 3])]
)
def test_masks_are_fitted_as_their_images_are(tap, grey, expected):
    save_image("p/a.jpg", np.zeros((64, 64, 3)))
    save_image("masks/a.png", np.tile(np.repeat(grey, 32), (64, 1)))
    Path("m.csv").write_text("image,mask\np/a.jpg,masks/a.png\n")
    for data in ("m.csv", gt.dataset("p", labels="masks")):
        assert_array_equal(
            batches(tap, data)[0].labels, np.tile(np.repeat(expected, 16), (1, 32, 1))
        )


def test_text_goes_through_the_models_tokenizer():
    table = text_model()
    rows = [{"text": text, "id": f"t{n}"} for n, text in enumerate(["a b c", "c", "b ? a a a a"])]
    Path("t.jsonl").write_text("\n".join(map(json.dumps, rows)))
    Path("tokenizer_config.json").write_text('{"model_max_length": 4}')
    tap = gt.load("text.onnx").tap("y", reduce="mean")
    run = tap.run(gt.dataset("t.jsonl", batch_size=2), out="run")
    tokens = [[1, 2, 3], [3], [2, 0, 1, 1]]
    assert_allclose(run.values["y"], [table[row].mean(0) for row in tokens], atol=1e-6)
    assert run.ids == ["t0", "t1", "t2"]


@pytest.mark.parametrize("bad", [[1], [0, 1], [2, 3, 5]])
def test_an_unreadable_sample_stops_the_run_or_is_recorded(tap, bad):
    paths, pixels = photos()
    for row in bad:
        Path(paths[row]).write_bytes(Path(paths[row]).read_bytes()[:200])
    data = gt.dataset("photos", batch_size=2)
    with pytest.raises(gt.InputError, match=f"{paths[bad[0]]}.*\n.*--skip-bad"):
        tap.run(data, out="run")
    run = tap.run(data, out="run", skip_bad=True)
    kept = [row for row in range(6) if row not in bad]
    assert [own for own, _ in run.skipped] == [paths[row] for row in bad]
    assert (run.ids, run.rows.tolist(), run.complete) == ([paths[i] for i in kept], kept, True)
    assert_array_equal(run.labels, data.labels[kept])
    assert_allclose(run.values["image"], pixels[kept], atol=1e-6)


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ("missing", {}, "does not exist"),
        (".", {}, "holds no images"),
        (X[:0], {}, "no samples"),
        (3, {}, "cannot make a data set"),
        (X, {"labels": Y[:3]}, "11 samples, and 3 labels"),
        (X, {"ids": ["a"]}, "11 samples, and 1 ids"),
        (X, {"batch_size": 0}, "from 1 up"),
        (X, {"preprocess": "nope"}, "no preprocessing"),
        ({"a": X, "b": X[:2]}, {}, "differ in their number"),
    ],
)
def test_bad_data_is_named(source, options, message):
    with pytest.raises(gt.InputError, match=message):
        gt.dataset(source, **options)


@pytest.mark.parametrize(
    ("text", "labels"),
    [
        ("a.png,N\nb.png,Y\nc.png,N\n", [0, 1, 0]),
        ("Image, label, from 2020\n\nfile name,label\na.png,1\nb.png,0\nc.png,1\n", [1, 0, 1]),
        ("path,label\na.png,1\npath,label\nb.png,0\nc.png,1\n", [1, 0, 1]),
        ("path,label,annotation\na.png,1,blurred\nb.png,0,\nc.png,1,\n", [1, 0, 1]),
        ("path,class name,class id\na.png,ant,7\nb.png,bee,2\nc.png,ant,7\n", [7, 2, 7]),
    ],
    ids=["a label like a header", "a title like one", "repeated", "remarks", "names and numbers"],
)
def test_words_that_name_columns_do_not_mislead(text, labels):
    Path("m.csv").write_text(text)
    data = gt.dataset("m.csv")
    assert list(data.ids) == ["a.png", "b.png", "c.png"]
    assert data.labels.tolist() == labels
