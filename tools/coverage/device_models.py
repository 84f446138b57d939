"""Holds pretrained models' values and gradients on a device to the CPU's, and prints a table.

python -m tools.coverage.device_models webgpu|openvino|cuda [MODEL...]

Each tap has every layer's value and gradient, and every weight's gradient, for a random cotangent.
The inputs are small, for a software adapter. tools/benchmarks/pretrained.py says what they need.
"""

import argparse
import re
import sys
import warnings

import numpy as np
import onnx
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import graphtap as gt
from graphtap.support.notes import NoteKind, of_kind
from harness.device_cases import DEVICES
from harness.half_models import in_float16
from harness.onnx_models import randn, relative_error
from tools.benchmarks import networks, pretrained

_MINILM = "Xenova/all-MiniLM-L6-v2"
# A gradient this much smaller than the usual one is 0 but for rounding, as a key's bias's is.
_NEGLIGIBLE = 1e-3


def _minilm(file):
    texts = ["A backward graph gives the gradient at every node.", "This one is padded."]
    tokenizer = Tokenizer.from_file(hf_hub_download(_MINILM, "tokenizer.json"))
    tokenizer.enable_padding()
    encoded = tokenizer.encode_batch(texts)
    fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    feeds = {name: np.array([getattr(e, field) for e in encoded]) for name, field in fields.items()}
    return hf_hub_download(_MINILM, f"onnx/{file}.onnx"), feeds


def _minilm_in_float16():
    path, feeds = _minilm("model")
    return in_float16(onnx.load(path)), feeds


def _detector():
    from tools.benchmarks import detector

    return detector.detector_file(), {"images": detector.pictures(1, seed=1)[0]}


def _paddle(kind, size):
    return pretrained.paddle(kind), pretrained.printed_lines(2, size=size)


MODELS = {
    "MiniLM": lambda: _minilm("model"),
    "MiniLM-float16": _minilm_in_float16,
    "MiniLM-int8": lambda: _minilm("model_quantized"),
    "ResNet-18": lambda: (pretrained.resnet18(), pretrained.photos(1)),
    "ResNet-50": lambda: (networks.resnet_file(), pretrained.photos(1)),
    "PaddleOCR-det": lambda: _paddle("det", (96, 64)),
    "PaddleOCR-rec": lambda: _paddle("rec", (96, 48)),
    "PaddleOCR-cls": lambda: _paddle("cls", (192, 48)),
    "YOLOv8-head": _detector,
}


def worst(found, expected, narrow, negligible=0.0):
    """The largest relative error among the floating-point tensors, and that tensor's name.

    A tensor that overflows on the CPU is left out, as the gradient of an attention mask does.
    So is a scalar in a float16 or int8 model, since the terms of its gradient may cancel.
    """
    fewest = 2 if narrow else 1
    floats = {k: x for k, x in expected.items() if x.dtype.kind == "f" and x.size >= fewest}
    sizes = {k: np.linalg.norm(np.float64(x)) / x.size**0.5 for k, x in floats.items()}
    sizes = {name: size for name, size in sizes.items() if np.isfinite(size)}
    floor = negligible * np.median(list(sizes.values()))
    errors = {k: relative_error(found[k], floats[k]) for k, size in sizes.items() if size > floor}
    return max((np.inf if np.isnan(x) else float(x), name) for name, x in errors.items())


def compare(path, feeds, device):
    """A row's cells, and whether the check of the first batch warned."""
    on_cpu = gt.load(path)
    name, y = next(iter(on_cpu.tap([])(feeds).outputs.items()))
    request = {"grad": {name: randn(*y.shape, dtype=y.dtype)}, "grad_parameters": "*"}
    expected = on_cpu.tap(**request)(feeds)
    tap = gt.load(path, **device).tap(**request)
    with warnings.catch_warnings(action="ignore"):
        found = tap(feeds)
    narrow = any(x.dtype in (np.float16, np.uint8, np.int8) for x in expected.values.values())
    errors = (
        worst(found.values, expected.values, narrow),
        worst(found.grads, expected.grads, narrow, _NEGLIGIBLE),
    )
    print(*errors, *found.notes, sep="\n  ", file=sys.stderr)
    fallen = re.search(r"runs on the CPU, not on \w+: (.*?) \(", " ".join(found.notes))
    cells = [*(f"{error:.0e}" for error, _ in errors), fallen[1] if fallen else "None"]
    if of_kind(found.notes, NoteKind.WARNING):
        return [*cells, "warns"], True
    return [*cells, "cannot tell" if "cannot tell" in " ".join(found.notes) else "passes"], False


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("device", choices=DEVICES)
    parser.add_argument("models", nargs="*", help=", ".join(MODELS))
    args = parser.parse_args()
    if unknown := set(args.models) - set(MODELS):
        parser.error(f"there is no model {min(unknown)}")
    print("| Model | Values | Gradients | Work on the CPU | The check |\n" + "| --- " * 5 + "|")
    failed = False
    for name in args.models or MODELS:
        try:
            cells, warned = compare(*MODELS[name](), DEVICES[args.device])
        except gt.GraphtapError as error:
            cells, warned = [str(error)], True
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
        failed |= warned
    return failed


if __name__ == "__main__":
    sys.exit(main())
