"""A model of a format that is not read is named, with the next step."""

import gzip
import shutil

import pytest

import graphtap as gt
from harness.onnx_models import CNN

NOISE = bytes(range(255, 0, -1))
GRAPH_DEF = b"\x0a\x10\x0a\x01x\x12\x0bPlaceholder"
IR = b'<?xml version="1.0"?>\n<net name="main" version="11">'
# The files, of which the first is opened, and words of the message.
CASES = [
    ({"m.onnx": b"\x1c\0\0\0TFL3" + NOISE}, "TensorFlow Lite.*tf2onnx.convert --tflite"),
    ({"m.ort": b"\x14\0\0\0ORTM" + NOISE}, r"\.ort format"),
    ({"m.pte": b"\x1c\0\0\0ET12" + NOISE}, "ExecuTorch"),
    ({"m.gguf": b"GGUF\x03\0\0\0" + NOISE}, "GGUF"),
    ({"m.xml": IR}, "OpenVINO IR.*graphtap diff"),
    ({"m.bin": NOISE, "m.xml": IR}, "OpenVINO IR"),
    ({"m.param": b"7767517\n75 83\n"}, "ncnn"),
    ({"m.bin": NOISE, "m.param": b"7767517\n"}, "ncnn"),
    ({"m.onnx": b"ftrt" + NOISE}, "TensorRT engine"),
    ({"m.engine": NOISE}, "TensorRT engine"),
    ({"m.mlmodel": b"\x08\x04\x12\x00"}, "Core ML"),
    ({"frozen.pb": GRAPH_DEF}, "TensorFlow graph.*--graphdef"),
    ({"saved_model.pb": b"\x08\x01\x12\x00"}, "SavedModel.*--saved-model"),
    ({"model.json": b'{"modelTopology": {}, "weightsManifest": []}'}, r"TensorFlow\.js"),
    ({"m.pdmodel": NOISE}, "paddle2onnx"),
    ({"inference.json": b'{"base_code": {"magic": "pir"}}'}, "paddle2onnx"),
    ({"m.caffemodel": b"\x0a\x03net"}, "Caffe"),
    ({"m.onnx.gz": gzip.compress(NOISE)}, "Unpack it"),
    ({"m.tflite": b"version https://git-lfs.github.com/spec/v1\n"}, "Git LFS pointer"),
]


@pytest.mark.parametrize(("files", "words"), CASES, ids=[words for _, words in CASES])
def test_a_file_of_another_format_is_named(files, words, tmp_path):
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    with pytest.raises(gt.ModelError, match=words):
        gt.diff(CNN, tmp_path / next(iter(files)))


@pytest.mark.parametrize(
    ("folder", "files", "words"),
    [
        ("export", ["saved_model.pb"], "SavedModel"),
        ("m.mlpackage", ["Manifest.json"], "Core ML"),
        ("export", ["m.xml", "m.bin"], "OpenVINO IR"),
        ("export", ["m.xml", "m.bin", "m.onnx"], "is a folder"),
    ],
)
def test_a_folder_of_another_format_is_named(folder, files, words, tmp_path):
    (tmp_path / folder).mkdir()
    for name in files:
        (tmp_path / folder / name).touch()
    with pytest.raises(gt.ModelError, match=words):
        gt.load(tmp_path / folder)


@pytest.mark.parametrize("name", ["saved_model.pb", "m.engine", "m.bin"])
def test_an_onnx_model_is_read_under_any_name(name, tmp_path):
    (tmp_path / "m.xml").touch()
    assert gt.load(shutil.copy(CNN, tmp_path / name)).outputs.keys() == gt.load(CNN).outputs.keys()
