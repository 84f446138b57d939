"""`graphtap diff` on models that the usual converters break, and what following its advice gives.

    python -m tools.benchmarks.precision_faults [detector] [detr] [t5] [whisper]

int8 is ONNX Runtime's `quantize_static` with its defaults, and float16 its `OnnxModel` converter.
The errors after the advice are measured in a plain session on other samples: int8 on the CPU, and
float16 on WebGPU.
"""

from __future__ import annotations

import argparse
import logging
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx
from onnxruntime import quantization
from onnxruntime.transformers.onnx_model import OnnxModel

import graphtap as gt
from graphtap.render.diff import lines
from harness.onnx_models import Calibration, relative_error, run_plain
from tools.benchmarks import pretrained
from tools.benchmarks.pretrained import Samples


def to_int8(source: Path, target: Path, samples: Samples, excluded: list[str]) -> None:
    quantization.quantize_static(source, target, Calibration(samples), nodes_to_exclude=excluded)


def to_float16(source: Path, target: Path, samples: Samples, excluded: list[str]) -> None:
    model = OnnxModel(onnx.load(source))
    model.convert_float_to_float16(False, keep_io_types=True, node_block_list=excluded)
    model.save_model_to_file(str(target))


def follow_advice(
    source: Path, convert: Callable, samples: Samples, tolerance: float, judge: Callable
) -> None:
    """Convert, compare, and convert again with the advice. `judge` describes a converted file."""
    with tempfile.TemporaryDirectory() as folder:
        target = Path(folder, "converted.onnx")
        convert(source, target, samples, [])
        start = time.perf_counter()
        found = gt.diff(source, target, gt.dataset(samples, batch_size=4), tolerance=tolerance)
        print("\n".join(lines(found, 120)))
        print(f"\nThat took {time.perf_counter() - start:.0f} s. As converted: {judge(target)}")
        if found.advice is not None:
            convert(source, target, samples, found.advice.nodes)
            print(f"With the advice: {judge(target)}")


def _errors(source: Path, samples: Samples, run: Callable = run_plain) -> Callable:
    expected = run_plain(source, samples)

    def judge(target: Path) -> str:
        found = run(target, samples)
        return ", ".join(f"{n} {relative_error(found[n], x):.2%} off" for n, x in expected.items())

    return judge


def _on_webgpu(path: Path, samples: Samples) -> Samples:
    return gt.load(path, device="webgpu", check_device=False).tap([])(samples).outputs


def detector() -> None:
    from tools.benchmarks.detector import detector_file, found, pictures

    source, (images, shapes) = detector_file(), pictures(32, seed=1)
    # In haze, the model is as unsure of many shapes as a real one is of real objects.
    images = (images - 0.5) * np.linspace(0.55, 0.8, 32, dtype="f").reshape(-1, 1, 1, 1) + 0.5
    expected = run_plain(source, {"images": images})["output0"]

    def judge(target: Path) -> str:
        output = run_plain(target, {"images": images})["output0"]
        count = f"{found(output, shapes)} of the float model's {found(expected, shapes)} shapes"
        return f"finds {count}, scores {relative_error(output[:, 4:], expected[:, 4:]):.1%} off"

    follow_advice(source, to_int8, {"images": pictures(16, seed=2)[0]}, 0.1, judge)


def detr() -> None:
    source = pretrained.detr()
    judge = _errors(source, pretrained.photos(4, 1, 320))
    follow_advice(source, to_int8, pretrained.photos(2, 2, 320), 0.1, judge)


def t5() -> None:
    source, name = pretrained.t5_encoder(), "google-t5/t5-small"
    judge = _errors(source, pretrained.texts(name, 2, 1, 32), _on_webgpu)
    follow_advice(source, to_float16, pretrained.texts(name, 4, 2, 32), 0.01, judge)


def whisper() -> None:
    source = pretrained.whisper_encoder()
    judge = _errors(source, pretrained.speech(1, 1), _on_webgpu)
    follow_advice(source, to_float16, pretrained.speech(1, 2), 0.01, judge)


def main() -> None:
    cases = {case.__name__: case for case in (detector, detr, t5, whisper)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="MODEL", help=", ".join(cases))
    names = parser.parse_args().names or list(cases)
    if unknown := set(names) - cases.keys():
        parser.error(f"there is no model {min(unknown)}")
    logging.disable(logging.WARNING)
    for name in names:
        print(f"\n## {name}\n", flush=True)
        cases[name]()


if __name__ == "__main__":
    main()
