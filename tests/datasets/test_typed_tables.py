"""Parquet, Arrow, DataFrames and their like, pairs of texts, audio, and a store as a DataFrame."""

import json
import tracemalloc
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pandas as pd
import pyarrow as pa
import pytest
import soundfile
from pyarrow import parquet

import graphtap as gt
from harness.onnx_models import parse, randn
from tests.runs.helpers import batches, photos, text_model

COLUMNS = {"id": [7, 8, 9], "text": ["a b", "c", "b"], "label": ["yes", "no", "yes"]}


def as_parquet(columns, path="data.parquet"):
    parquet.write_table(pa.table(columns), path, row_group_size=2)
    return path


def as_arrow(columns, new):
    table = pa.table(columns)
    with new("data.arrow", table.schema) as file:
        file.write_table(table, 2)
    return "data.arrow"


def as_shards(columns):
    Path("shards").mkdir()
    for number, part in enumerate([slice(2), slice(2, None)]):
        as_parquet(pa.table(columns)[part], f"shards/train-{number}.parquet")
    return "shards"


class HuggingFaceDataset:
    """The members of `datasets.Dataset` that are read."""

    def __init__(self, columns, **features):
        self._table, self.features = pa.table(columns), features

    def __len__(self):
        return len(self._table)

    def with_format(self, kind):
        return {"arrow": self._table}[kind]


FORMS = {
    "parquet": as_parquet,
    "arrow file": lambda columns: as_arrow(columns, pa.ipc.new_file),
    "arrow stream": lambda columns: as_arrow(columns, pa.ipc.new_stream),
    "shards": as_shards,
    "table": pa.table,
    "data frame": lambda columns: pd.DataFrame(columns, index=[5, 3, 1]),
    "dict": dict,
    "records": lambda columns: pd.DataFrame(columns).to_dict("records"),
    "hugging face": HuggingFaceDataset,
}
forms = pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)


def passing(shape):
    return gt.load(parse(f"g (float[{shape}] x) => (float[{shape}] y) {{ y = Identity(x) }}"))


def tokens(data):
    text_model()
    (batch,) = batches(gt.load("text.onnx").tap([]), data)
    return batch


@forms
def test_texts_labels_and_ids(form):
    data = gt.dataset(form(COLUMNS))
    batch = tokens(data)
    assert batch.inputs["input_ids"].tolist() == [[1, 2], [3, 4], [2, 4]]
    assert (batch.ids, batch.labels.tolist(), data.classes) == ([7, 8, 9], [1, 0, 1], ("no", "yes"))


@forms
def test_named_columns_and_pairs(form):
    columns = {"Ask": ["a", "b", "c"], "reply": ["c", "a", "b"], "stars": [1.5, 2.0, None]}
    batch = tokens(gt.dataset(form(columns), text=["Ask", "reply"], labels="stars"))
    assert batch.inputs["input_ids"].tolist() == [[1, 3], [2, 1], [3, 2]]
    np.testing.assert_array_equal(batch.labels, [1.5, 2, np.nan])


def test_a_manifest_has_pairs_by_their_usual_names_or_a_named_column():
    Path("m.csv").write_text("premise,hypothesis,label\na,b,1\nc,a,0\n")
    assert tokens("m.csv").inputs["input_ids"].tolist() == [[1, 2], [3, 1]]
    assert tokens(gt.dataset("m.csv", text="hypothesis")).inputs["input_ids"].tolist() == [[2], [1]]


@forms
def test_a_column_of_vectors(form):
    x = randn(3, 4)
    (batch,) = batches(passing("N,4").tap([]), form({"x": x.tolist(), "label": [0, 1, 0]}))
    np.testing.assert_array_equal(batch.predictions, x)
    assert batch.labels.tolist() == [0, 1, 0]


@pytest.mark.parametrize("form", [as_parquet, pd.DataFrame])
def test_columns_of_numbers_are_one_input(form):
    columns = {"age": [30, 40], "height": [1.5, 2.0], "target": [0, 1]}
    (batch,) = batches(passing("N,2").tap([]), form(columns))
    assert batch.predictions.tolist() == [[30, 1.5], [40, 2]]
    with pytest.raises(gt.InputError, match="2 columns of numbers: age, height"):
        batches(passing("N,3").tap([]), form(columns))


def test_beside_labels_of_their_own_all_numbers_are_features():
    points = pd.DataFrame({"x": [1.0, 2.0], "y": [3.0, 4.0]})
    (batch,) = batches(passing("N,2").tap([]), (points, [0, 1]))
    assert (batch.predictions.tolist(), batch.labels.tolist()) == ([[1, 3], [2, 4]], [0, 1])


def test_a_tokenised_table_gives_its_own_tokens_padded():
    columns = COLUMNS | {"input_ids": [[3], [3, 3], [1]], "attention_mask": [[1], [1, 1], [1]]}
    batch = tokens(as_parquet(columns))
    assert batch.inputs["input_ids"].tolist() == [[3, 0], [3, 3], [1, 0]]
    assert batch.inputs["attention_mask"].tolist() == [[1, 0], [1, 1], [1, 0]]


@pytest.mark.parametrize("in_file", [True, False])
def test_images_in_cells_and_hugging_faces_class_names(cnn, in_file):
    (paths, pixels), names = photos(3), ["z", "a"]
    cells = [{"bytes": Path(path).read_bytes(), "path": None} for path in paths]
    table = pa.table({"image": cells, "label": [1, 0, -1]})
    about = json.dumps({"info": {"features": {"label": {"names": names, "_type": "ClassLabel"}}}})
    data = gt.dataset(
        as_parquet(table.replace_schema_metadata({"huggingface": about}))
        if in_file
        else HuggingFaceDataset(table, label=SimpleNamespace(names=names))
    )
    run = cnn.tap("image").run(data, out="run")
    np.testing.assert_allclose(run.values["image"], pixels, atol=1e-6)
    assert (run.classes, run.labels.tolist()) == (("z", "a"), [1, 0, -100])


def test_a_large_file_is_read_a_few_rows_at_a_time_in_any_order():
    x = randn(2000, 4096)
    column = pa.FixedSizeListArray.from_arrays(x.ravel(), 4096)
    parquet.write_table(pa.table({"x": column}), "data.parquet", use_dictionary=False)
    before, rows = pa.total_allocated_bytes(), np.array([1999, 3, 1000])
    tracemalloc.start()
    found = gt.dataset("data.parquet").contents.named["x"][rows]
    peak = tracemalloc.get_traced_memory()[1] + pa.total_allocated_bytes() - before
    tracemalloc.stop()
    np.testing.assert_array_equal(found, x[rows])
    assert peak < x.nbytes / 4


@pytest.mark.parametrize(
    ("words", "make"),
    [
        ("row 1 has nothing under 'text'", lambda: pd.DataFrame({"text": ["a", None]})),
        ("has no rows", lambda: as_parquet(pa.table(COLUMNS)[:0])),
        ("differ in their number", lambda: {"text": ["a"], "label": [1, 2]}),
        ("--text-column", lambda: {"left": ["a"], "right": ["b"]}),
        ("as Parquet", lambda: Path("x.parquet").write_text("text\na") and "x.parquet"),
    ],
)
def test_a_mistake_is_named(words, make):
    with pytest.raises(gt.InputError, match=words):
        gt.dataset(make())


def tone(hertz, rate, seconds=0.1):
    return 0.5 * np.sin(2 * np.pi * hertz * np.arange(round(rate * seconds)) / rate)


@pytest.fixture
def sounds():
    for name, hertz, rate in ("high/a.wav", 1000, 44100), ("low/b.flac", 200, 8000):
        Path("sounds", name).parent.mkdir(parents=True)
        soundfile.write(f"sounds/{name}", np.stack([tone(hertz, rate)] * 2, 1), rate)
    return "sounds"


@pytest.mark.parametrize("shape", ["N,T", "N,1,T"])
def test_audio_is_mixed_and_resampled(sounds, shape):
    data = gt.dataset(sounds, sample_rate=16000)
    (batch,) = batches(passing(shape).tap([]), data)
    expected = np.stack([tone(1000, 16000), tone(200, 16000)])
    found = batch.predictions.reshape(2, -1)
    np.testing.assert_allclose(found[:, 100:-100], expected[:, 100:-100], atol=2e-3)
    assert data.classes == ("high", "low")


def test_the_rate_beside_the_model_is_followed_and_saved_with_it(sounds):
    onnx.save(parse("g (float[N,1000] x) => (float[N,1000] y) { y = Neg(x) }"), "m.onnx")
    Path("preprocessor_config.json").write_text('{"sampling_rate": 8000, "do_normalize": true}')
    model = gt.load("m.onnx").cut("y")
    Path("preprocessor_config.json").unlink()
    (batch,) = batches(model.tap([]), sounds)
    wave = tone(200, 8000)
    np.testing.assert_allclose(batch.inputs["x"][1], np.pad(wave / wave.std(), (0, 200)), atol=1e-3)
    (batch,) = batches(model.tap([]), gt.dataset(sounds, sample_rate=16000))
    assert any("overrides the model's 8,000 Hz" in note for note in batch.notes)


def test_a_damaged_clip_is_skipped_and_a_model_of_spectra_refused(sounds):
    Path("sounds/low/c.wav").write_text("no sound")
    run = passing("N,T").tap("y").run(sounds, out="run", skip_bad=True)
    assert len(run) == 2 and "cannot be read as audio" in run.skipped[0][1]
    with pytest.raises(gt.InputError, match="does not take just a waveform"):
        passing("N,80,T").tap([]).run(sounds)


def test_a_store_gives_pooled_features_with_ids_and_labels(cnn):
    paths, pixels = photos(4)
    frame = cnn.tap("image", reduce="mean", outputs=False).run("photos", out="run").to_pandas()
    assert list(frame) == ["id", "label", "image.0", "image.1", "image.2"]
    assert (list(frame.id), list(frame.label)) == (paths, ["cat", "cat", "dog", "dog"])
    np.testing.assert_allclose(frame.iloc[:, 2:], pixels.mean((2, 3)), atol=1e-6)
    with pytest.raises(gt.InputError, match="not pooled"):
        cnn.tap("image").run("photos", out="whole").to_pandas()
