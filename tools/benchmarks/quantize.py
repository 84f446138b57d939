"""`graphtap quantize` beside NNCF's accuracy control in int8, and ModelOpt's AutoCast in float16.

    python -m tools.benchmarks.quantize [--only TOOL] [--budget X] [MODEL...]

Both tools get the same samples and the same budget. Each file is then judged on other samples, in a
plain session: int8 on the CPU, and float16 on WebGPU. The error is that of the worst of the parts
listed here. Every session has one thread, and times are CPU seconds, so that other work on the
machine does not move them. The peers need `pip install nncf "nvidia-modelopt[onnx]"`.
"""

from __future__ import annotations

import argparse
import logging
import os
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import threadpoolctl
from huggingface_hub import hf_hub_download

import graphtap as gt
from graphtap.analysis.structure.compute import Compute
from graphtap.graph import facts, operators
from graphtap.graph.shapes.footprint import sizes_of
from harness.onnx_models import relative_error
from tools.benchmarks import pretrained
from tools.benchmarks.measuring import hardware
from tools.benchmarks.pretrained import Samples

MINILM, T5 = "sentence-transformers/all-MiniLM-L6-v2", "google-t5/t5-small"


@dataclass
class Case:
    file: Callable[[], Path]
    # Takes a count and a seed.
    samples: Callable[[int, int], Samples]
    budget: float
    parts: tuple = (np.s_[:],)
    to: str = "int8"
    given: int = 96
    unseen: int = 64


def _detector() -> Path:
    from tools.benchmarks.detector import detector_file

    return detector_file()


def _shapes(count: int, seed: int) -> Samples:
    from tools.benchmarks.detector import pictures

    return {"images": pictures(count, seed)[0]}


def _pages(count: int, seed: int) -> Samples:
    return pretrained.printed_lines(count, seed, (320, 192))


CASES = {
    "resnet18": Case(pretrained.resnet18, pretrained.photos, 0.02),
    "ocr-det": Case(lambda: pretrained.paddle("det"), _pages, 0.08),
    "ocr-rec": Case(lambda: pretrained.paddle("rec"), pretrained.printed_lines, 0.2),
    "detector": Case(_detector, _shapes, 0.012, (np.s_[:, :4], np.s_[:, 4:])),
    "minilm": Case(
        lambda: Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")),
        lambda count, seed: pretrained.texts(MINILM, count, seed),
        0.1,
    ),
    "t5": Case(
        pretrained.t5_encoder,
        lambda count, seed: pretrained.texts(T5, count, seed, 32),
        0.01,
        to="float16",
        given=12,
        unseen=8,
    ),
    "whisper": Case(
        pretrained.whisper_encoder, pretrained.speech, 0.01, to="float16", given=6, unseen=1
    ),
}


def _batches(samples: Samples, size: int) -> list[Samples]:
    count = len(next(iter(samples.values())))
    return [{n: x[at : at + size] for n, x in samples.items()} for at in range(0, count, size)]


def _outputs(model: Path | onnx.ModelProto, batches: list[Samples]) -> np.ndarray:
    given = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    session = onnxruntime.InferenceSession(given, providers=["CPUExecutionProvider"])
    return np.concatenate([session.run(None, batch)[0] for batch in batches])


def _error(case: Case, found: np.ndarray, expected: np.ndarray) -> float:
    return max(relative_error(found[part], expected[part]) for part in case.parts)


def with_graphtap(case: Case, samples: Samples, target: Path) -> str:
    model = gt.load(case.file(), device="webgpu" if case.to == "float16" else "cpu")
    small = gt.quantize(model, samples, to=case.to, max_error=case.budget)
    small.save(target)
    return f"{small.quantization.evaluations}"


def with_nncf(case: Case, samples: Samples, target: Path) -> str:
    import nncf

    nncf.disable_logging()
    model, batches, count = onnx.load(case.file()), _batches(samples, 1), 0
    if model.opset_import[0].version < 13:
        # Or it would have no scale for each channel.
        model = onnx.version_converter.convert_version(model, 13)
    session = onnxruntime.InferenceSession(case.file())
    for batch in batches:
        batch["expected"] = session.run(None, batch)[0]

    def inputs(batch: Samples) -> Samples:
        return {name: x for name, x in batch.items() if name != "expected"}

    def validate(candidate: onnx.ModelProto, items: list[Samples]) -> tuple[float, list[float]]:
        nonlocal count
        count, items = count + 1, list(items)
        found = _outputs(candidate, list(map(inputs, items)))
        expected = np.concatenate([item["expected"] for item in items])
        each = [1 - _error(case, x[None], y[None]) for x, y in zip(found, expected, strict=True)]
        return 1 - _error(case, found, expected), each

    # It gets the split that graphtap makes: two thirds to calibrate on, and a third to measure on.
    held_out = len(batches) // 3
    calibration, validation = (
        nncf.Dataset(x, inputs) for x in (batches[held_out:], batches[:held_out])
    )
    kind = nncf.ModelType.TRANSFORMER if "input_ids" in samples else None
    quantised = nncf.quantize_with_accuracy_control(
        model, calibration, validation, validate, max_drop=case.budget, model_type=kind
    )
    onnx.save(quantised, target)
    return f"{count}"


def with_autocast(case: Case, samples: Samples, target: Path) -> str:
    from modelopt.onnx.autocast import convert_to_mixed_precision

    np.savez(data := target.with_suffix(".npz"), **samples)
    converted = convert_to_mixed_precision(
        str(case.file()), "fp16", keep_io_types=True, calibration_data=str(data), providers=["cpu"]
    )
    onnx.save(converted, target)
    return ""


def narrow_shares(original: Path, path: Path, samples: Samples) -> tuple[float, float]:
    """The shares of MACs and of products whose two factors are both quantised, or in float16."""

    def is_narrow(value) -> bool:
        node = value.producer()
        while node is not None and node.op_type in operators.MOVES:
            node = node.inputs[0].producer()
        is_half = value.dtype == facts.DataType.FLOAT16
        return is_half or (node is not None and node.op_type == "DequantizeLinear")

    source = gt.load(original).source
    compute = Compute(source, sizes_of(source.standard.graph, _batches(samples, 1)[0]))
    macs = {x.name: compute.of_node(x) for x in source.standard.graph if compute.of_node(x)}
    nodes = (x for x in gt.load(path).source.standard.graph if x.name in macs)
    narrow = [macs[node.name] for node in nodes if all(map(is_narrow, node.inputs[:2]))]
    return sum(narrow) / sum(macs.values()), len(narrow) / len(macs)


def compare(name: str, case: Case, tools: dict[str, Callable]) -> None:
    samples, unseen = case.samples(case.given, 0), _batches(case.samples(case.unseen, 1), 2)
    expected = _outputs(case.file(), unseen)
    for tool, convert in tools.items():
        with tempfile.TemporaryDirectory() as folder:
            target, start = Path(folder, "small.onnx"), time.process_time()
            try:
                evaluations = convert(case, samples, target)
            except gt.BudgetError as error:
                print(f"| {name} | {tool} | {error} |", flush=True)
                continue
            times = f"{time.process_time() - start:.0f} s"
            if case.to == "int8":
                found = _outputs(target, unseen)
            else:
                tap = gt.load(target, device="webgpu", check_device=False).tap([])
                found = np.concatenate([next(iter(tap(x).outputs.values())) for x in unseen])
            shares = " | ".join(f"{x:.1%}" for x in narrow_shares(case.file(), target, samples))
            size = target.stat().st_size / case.file().stat().st_size
            errors = f"{case.budget:.1%} | {_error(case, found, expected):.2%}"
            print(
                f"| {name} | {tool} | {errors} | {shares} | {size:.0%} | {times} | {evaluations} |",
                flush=True,
            )


def use_one_thread() -> None:
    """The peers open sessions of their own, and take no option for their threads."""
    opening = onnxruntime.InferenceSession.__init__

    def open_with_one(self, model, sess_options=None, *arguments, **named):
        options = sess_options or onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        opening(self, model, options, *arguments, **named)

    onnxruntime.InferenceSession.__init__ = open_with_one
    threadpoolctl.threadpool_limits(1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="MODEL", help=", ".join(CASES))
    parser.add_argument("--only", choices=["graphtap", "peer"], help="Run one tool alone.")
    parser.add_argument("--budget", type=float, help="In place of each model's own.")
    options = parser.parse_args()
    if unknown := set(options.names) - CASES.keys():
        parser.error(f"there is no model {min(unknown)}")
    # NNCF sends no telemetry where this is set.
    os.environ["NNCF_CI"] = "1"
    logging.disable(logging.WARNING)
    use_one_thread()
    print(hardware())
    print("| Model | Tool | Budget | Error | MACs | Products | Size | Time | Evaluations |")
    for name in options.names or CASES:
        case = CASES[name]
        case.budget = options.budget or case.budget
        peer = {"NNCF": with_nncf} if case.to == "int8" else {"AutoCast": with_autocast}
        ours = {"graphtap": with_graphtap}
        compare(name, case, {"graphtap": ours, "peer": peer, None: ours | peer}[options.only])


if __name__ == "__main__":
    main()
