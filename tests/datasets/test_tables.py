"""Quotation marks, unused columns, and tables of labels and ids."""

import csv
from pathlib import Path

import numpy as np
import pytest

import graphtap as gt
from graphtap.inputs import examples
from tests.runs.helpers import X, batches, photos, save_image, text_model


def written(name, text, encoding="utf-8"):
    Path(name).write_bytes(text.encode(encoding))
    return name


@pytest.mark.parametrize("header", [("text", "label"), ("label", "text"), ("id", "text", "label")])
@pytest.mark.parametrize("labels", ["0123", "abcd"])
@pytest.mark.parametrize(
    "texts",
    [
        ['"An opening', "plain", 'it is 12"', "last"],
        ["first", '"open', 'closed"', "last"],
        ['"', "a", "b", '"'],
        ['"Hello" she said', "a", '"never closed', "b"],
    ],
)
def test_stray_quotes_in_a_tsv_merge_no_rows(header, labels, texts):
    columns = {"id": "wxyz", "text": texts, "label": labels}
    rows = [header, *zip(*map(columns.get, header), strict=True)]
    data = gt.dataset(written("t.tsv", "".join("\t".join(row) + "\n" for row in rows)))
    assert (data.contents.items, data.labels.tolist()) == (texts, [0, 1, 2, 3])


def test_stray_quotes_in_one_row_merge_no_cells():
    data = gt.dataset(written("t.tsv", 'text\tsize\tlabel\n"big\t12"\t1\nsmall\t3\t0\n'))
    assert (data.contents.items, data.labels.tolist()) == (['"big', "small"], [1, 0])


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
def test_a_tsv_with_proper_quoting_is_read_as_it_was_written(quoting, order):
    texts = ["two\nlines", 'say "hi"', "a\tb", "a\tb\nc", '"a"\n\nb', "plain"]
    with open("t.tsv", "w", newline="") as file:
        rows = [("text", "label"), *zip(texts, range(6), strict=True)]
        csv.writer(file, delimiter="\t", quoting=quoting).writerows(row[::order] for row in rows)
    data = gt.dataset("t.tsv")
    assert (data.contents.items, data.labels.tolist(), data.notes) == (texts, [*range(6)], [])


def test_a_csv_whose_quotation_takes_in_other_rows_has_a_warning():
    data = gt.dataset(written("t.csv", 'text,label\n"open,1\nplain,0\n12",0\nlast,1\n'))
    assert "line 2 opens a quotation" in data.notes[0]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("t.csv", "text,Text_Pair,label,blank\na,b,1,\n"),
        ("t.jsonl", '{"text": "a", "Text_Pair": "b", "label": 1}'),
    ],
)
def test_an_ignored_column_is_named_as_the_file_spells_it(name, text):
    notes = gt.dataset(written(name, text)).notes
    assert notes == [f"Columns of {name} that were ignored: Text_Pair."]


def test_a_row_of_totals_is_noted_as_an_empty_text():
    data = gt.dataset(written("t.csv", "id,text,label\na,one,1\nTotal,,1\n"))
    assert data.notes == ["Warning: these lines of t.csv have an empty text: 3."]


def test_a_text_file_to_explain_is_read_like_a_table():
    text_model()
    source = gt.load("text.onnx").source
    found = examples.from_texts(source, [Path(written("a.txt", "a c\r\n", "utf-16"))])
    assert found.tokenizer.decode(found.inputs["input_ids"][0].tolist()) == "a c"
    assert found.files == [Path("a.txt")]


def test_columns_that_other_labels_leave_unused_are_named():
    written("l.csv", "id,label,weight\na,1,3\n")
    data = gt.dataset(written("t.csv", "id,text,extra\na,one,2\n"), labels="l.csv")
    assert [note.rpartition(" ")[2] for note in data.notes] == ["extra.", "weight."]


SOURCES = {
    "arrays": lambda: (X[:3], list("abc")),
    "named arrays": lambda: ({"image": X[:3], "ids": np.array(list("abc"))}, None),
    "texts": lambda: (["one", "two", "three"], list("abc")),
    "a file of ids": lambda: (X[:3], written("ids.csv", "ID\na\n b\nc\n", "utf-16")),
    "manifest of texts": lambda: (written("t.csv", "id,text\na,x\nb,y\nc,z\n"), None),
    "manifest of files": lambda: (written("t.csv", "id,path\na,1.png\nb,2.png\nc,3.png"), None),
    "files": lambda: (["a.png", "b.png", "c.png"], None),
    "files with ids": lambda: (["1.png", "2.png", "3.png"], list("abc")),
    "paths as ids": lambda: (X[:3], ["set/a.png", "set/b.png", "set/c.png"]),
    "a data set": lambda: (gt.dataset(X[:3], ids=list("abc")), None),
}


@pytest.mark.parametrize("header", ["id,label\n", "name,label\n", ""])
@pytest.mark.parametrize("kind", SOURCES)
def test_a_table_of_labels_is_matched_for_every_source(kind, header):
    source, ids = SOURCES[kind]()
    written("l.csv", f"{header}c,7\nd,9\na,5\nb,6\n")
    assert gt.dataset(source, ids=ids, labels="l.csv").labels.tolist() == [5, 6, 7]


@pytest.mark.parametrize(
    ("ids", "cells"),
    [
        (None, ["2", "0", "1"]),
        (["007", "008", "009"], ["9", "7.0", "8"]),
        (["a", "A", "b"], ["b", "a", "A"]),
        (["a", "b", "c"], ["set\\c.png", "set/a.png", "set/b.png"]),
    ],
)
def test_ids_match_as_spreadsheets_and_other_systems_write_them(ids, cells):
    written("l.csv", "label;id\n" + "".join(map("{};{}\n".format, (7, 5, 6), cells)))
    assert gt.dataset(X[:3], ids=ids, labels="l.csv").labels.tolist() == [5, 6, 7]


@pytest.mark.parametrize("labels", ["l.csv", "l.npz"])
@pytest.mark.parametrize("ids", [["a", "b", "c"], [0, 1, 2]])
def test_an_iterables_labels_are_matched_batch_by_batch(tap, labels, ids):
    written("l.csv", f"id,label\n{ids[2]},7\n{ids[0]},5\n{ids[1]},6\n")
    np.savez("l.npz", ids=np.roll(ids, 1), labels=[7, 5, 6])
    own = [{"image": X[:2], "ids": ids[:2]}, {"image": X[2:3], "ids": ids[2:]}]
    bare = gt.dataset([X[:2], X[2:3]], labels=labels, ids=ids if ids[0] else None)
    for data in (gt.dataset(own, labels=labels), bare):
        assert [batch.labels.tolist() for batch in batches(tap, data)] == [[5, 6], [7]]


def test_labels_that_cannot_be_matched_are_refused_or_noted():
    written("l.csv", "id,label\nb,1\na,0\n")
    with pytest.raises(gt.InputError, match="no row for c"):
        gt.dataset(X[:2], ids=["a", "c"], labels="l.csv")
    assert "taken in order" in gt.dataset(X[:2], labels="l.csv").notes[0]
    assert "share a row" in gt.dataset(["x/a.png", "y/a.png"], labels="l.csv").notes[0]
    with pytest.raises(gt.InputError, match="line 3 names 'a' a second time"):
        gt.dataset(X[:1], ids=["a"], labels=written("l.csv", "id,label\na,1\na,0\n"))


def test_a_table_that_repeats_the_texts_is_matched_by_them():
    written("l.csv", "text,label\ntwo,2\none,1\n")
    assert gt.dataset(["one", "two"], labels="l.csv").labels.tolist() == [1, 2]


def test_masks_are_matched_to_files_in_any_order(tap):
    paths, _ = photos(2)
    for number in range(2):
        save_image(f"masks/{number:02d}.png", np.full((32, 32), number + 2))
    (batch,) = batches(tap, gt.dataset(paths[::-1], labels="masks"))
    assert batch.labels[:, 0, 0].tolist() == [3, 2]


@pytest.mark.parametrize("other", ["cat.", "\uff43\uff41\uff54"])
def test_a_full_stop_or_wide_letters_make_no_new_class(other, tmp_path):
    (tmp_path / "t.csv").write_text(f"text,label\na,{other}\nb,cat\nc,dog\n", "utf-8")
    data = gt.dataset(tmp_path / "t.csv")
    assert (data.classes, data.labels.tolist()) == (("cat", "dog"), [0, 0, 1])


def test_a_table_of_ids_alone_gives_no_labels(tmp_path):
    (tmp_path / "t.csv").write_text("id\n2\n1\n")
    with pytest.raises(gt.InputError, match="needs a column called `label`"):
        gt.dataset(np.zeros((2, 3)), ids=[1, 2], labels=tmp_path / "t.csv")


@pytest.mark.parametrize(
    ("last", "words"), [("Total,x,3", "line 4 looks like a total"), ("e,,3", "an empty text: 4")]
)
def test_a_row_that_may_be_no_sample_is_named(last, words, tmp_path):
    (tmp_path / "t.csv").write_text(f"text1,text2,label\na,b,1\nc,d,2\n{last}\n")
    assert any(words in note for note in gt.dataset(tmp_path / "t.csv").notes)
