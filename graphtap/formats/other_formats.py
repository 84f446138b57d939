"""Names the model formats that graphtap does not read, and says what to do with each."""

from __future__ import annotations

import re
from pathlib import Path

_TORCH = "Export the model with `torch.onnx.export`."
_KERAS = 'Export the model with `model.export(path, format="onnx")`.'
_SOURCE = (
    "Give the ONNX model that it was made from. `graphtap diff` can compare that with tensors "
    "that its own runtime saved in an .npz file."
)
_ORIGINAL = "Export the model that it was made from to ONNX."


def _convert(command: str) -> str:
    return f"Convert it with `{command}`."


_TFLITE = f"a TensorFlow Lite model. {_convert('python -m tf2onnx.convert --tflite')}"
_SAVED_MODEL = f"a TensorFlow SavedModel. {_convert('python -m tf2onnx.convert --saved-model')}"
_GRAPH_DEF = f"a TensorFlow graph. {_convert('python -m tf2onnx.convert --graphdef')}"
_CHECKPOINT = f"a TensorFlow checkpoint. {_convert('python -m tf2onnx.convert --checkpoint')}"
_TFJS = f"a TensorFlow.js model. {_convert('python -m tf2onnx.convert --tfjs')}"
_PADDLE = f"a PaddlePaddle model. {_convert('paddle2onnx')}"
_OPENVINO = f"an OpenVINO IR model. {_SOURCE}"
_TENSORRT = f"a TensorRT engine. {_SOURCE}"
_NCNN = f"an ncnn model. {_SOURCE}"
_CORE_ML = f"a Core ML model. {_ORIGINAL}"
_CAFFE = "a Caffe model. Convert it to ONNX first."
_KERAS_FILE = f"a Keras file. {_KERAS}"

# Patterns for the first bytes of a file. None of them fits the start of an ONNX model.
_STARTS = {
    rb"PK\x03\x04.*(metadata|config)\.json": _KERAS_FILE,
    rb"PK\x03\x04.*\.npy": "an archive of NumPy arrays.",
    rb"PK\x03\x04": f"a PyTorch file or another zip archive. {_TORCH}",
    rb"\x89HDF": f"an HDF5 file, as Keras writes. {_KERAS}",
    rb"\x80[\x02-\x05]": f"a pickle, as PyTorch writes, and pickles are never loaded. {_TORCH}",
    rb"\x93NUMPY": "a NumPy array.",
    rb".{4}\0{4}\{\"": "a safetensors file, which holds weights but no graph.",
    rb"(?i)\s*<(!doctype|html)": "a web page. Download the raw file instead.",
    rb"\x1f\x8b|BZh\d|\xfd7zXZ|\x28\xb5\x2f\xfd|.{257}ustar[\0 ]": "an archive. Unpack it first.",
    rb".{3}\0TFL3": _TFLITE,
    rb".{3}\0ORTM": f"in ONNX Runtime's own .ort format. {_SOURCE}",
    rb".{3}\0ET\d\d": f"an ExecuTorch program. {_TORCH}",
    rb"GGUF|lmgg|tjgg": f"a GGUF or GGML file, which holds weights but no graph. {_ORIGINAL}",
    rb"[fp]trt|.{2}\0\0\{.*[fp]trt": _TENSORRT,
    rb"(\xef\xbb\xbf)?\s*(<\?xml[^>]*>\s*)?<net\b": _OPENVINO,
    rb"7767517\s|\xdd\x85\x76\x00": _NCNN,
    rb"RKNN": f"a Rockchip RKNN model. {_SOURCE}",
}
# Formats without a signature. They are considered only for a file that is no ONNX model.
_SUFFIXES = {
    ".tflite": _TFLITE,
    ".mlmodel": _CORE_ML,
    ".mlpackage": _CORE_ML,
    ".mlmodelc": _CORE_ML,
    ".engine": _TENSORRT,
    ".plan": _TENSORRT,
    ".trt": _TENSORRT,
    ".pbtxt": _GRAPH_DEF,
    ".meta": _CHECKPOINT,
    ".index": _CHECKPOINT,
    ".pdmodel": _PADDLE,
    ".pdiparams": _PADDLE,
    ".pdparams": _PADDLE,
    ".caffemodel": _CAFFE,
    ".prototxt": _CAFFE,
    ".mnn": f"an MNN model. {_SOURCE}",
    ".dlc": f"a Qualcomm DLC model. {_SOURCE}",
    ".hef": f"a Hailo model. {_SOURCE}",
    ".weights": "a file of Darknet weights. Convert the model to ONNX first.",
}
# Weights that say nothing of themselves, by the suffix of the graph beside them.
_BESIDE_BIN = {".xml": _OPENVINO, ".param": _NCNN}
# A GraphDef starts with a node, whose name comes first and whose operator second.
_FIRST_NODE = rb"\x0a[\x80-\xff]*[\x01-\x7f]\x0a[\x01-\x7f][\w./-]+\x12[\x01-\x7f][A-Z]"


def by_signature(start: bytes, path: Path) -> str | None:
    """What a file is that starts with these bytes, if that is surely not ONNX."""
    if path.suffix == ".keras" and start.startswith(b"PK"):
        return _KERAS_FILE
    return next((x for pattern, x in _STARTS.items() if re.match(pattern, start, re.DOTALL)), None)


def of_unreadable(start: bytes, path: Path) -> str | None:
    """What a file probably is that could not be read as ONNX."""
    suffix = path.suffix.lower()
    if path.name == "saved_model.pb":
        return _SAVED_MODEL
    if re.match(_FIRST_NODE, start):
        return _GRAPH_DEF
    beside = (x for other, x in _BESIDE_BIN.items() if path.with_suffix(other).is_file())
    return next(beside, None) if suffix == ".bin" else _SUFFIXES.get(suffix)


def of_folder(path: Path) -> str | None:
    """What a folder is, if it holds a model of another format and no ONNX model."""
    if any(path.glob("*.onnx")):
        return None
    if any(path.glob("saved_model.pb*")):
        return _SAVED_MODEL
    if any(file.with_suffix(".bin").is_file() for file in path.glob("*.xml")):
        return _OPENVINO
    if any(path.glob("*.pdiparams")):
        return _PADDLE
    return _CORE_ML if _SUFFIXES.get(path.suffix.lower()) == _CORE_ML else None


def of_json(document: object) -> str | None:
    """What a JSON document is, if it is the graph of another framework than MXNet."""
    keys = document if isinstance(document, dict) else {}
    return _TFJS if "modelTopology" in keys else _PADDLE if "base_code" in keys else None
