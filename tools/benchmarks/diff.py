"""`graphtap diff` on MiniLM and its quantised forms.

    python -m tools.benchmarks.diff speed [--alone]     beside Polygraphy, on 8×128 tokens
    python -m tools.benchmarks.diff float [--static]    what leaving five nodes in float gains

The models come from Hugging Face. The text is the documentation that Python ships.
"""

from __future__ import annotations

import argparse
import logging
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import onnx
import onnxruntime
from huggingface_hub import hf_hub_download
from onnxruntime import quantization
from tokenizers import Tokenizer

import graphtap as gt
from harness.onnx_models import Calibration

Batch = dict[str, np.ndarray]
SAMPLES, TOKENS, LEFT, DRAWS = 8, 128, 5, 5


def fetch(name: str) -> str:
    return hf_hub_download("Xenova/all-MiniLM-L6-v2", name)


def batches(count: int) -> list[Batch]:
    tokenizer = Tokenizer.from_file(fetch("tokenizer.json"))
    tokenizer.enable_truncation(TOKENS)
    texts = [text for _, text in sorted(topics.items()) if len(text.split()) > TOKENS]
    ids = np.array([x.ids for x in tokenizer.encode_batch(texts[: count * SAMPLES])])
    return [
        {"input_ids": x, "attention_mask": np.ones_like(x), "token_type_ids": np.zeros_like(x)}
        for x in np.split(ids, count)
    ]


def timed(name: str, *commands: list) -> float:
    """Exit status 1 means drift, for both tools."""
    start, cpu, peak, lines = time.perf_counter(), 0.0, 0, 0
    for command in commands:
        process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        text = process.stdout.read().decode()
        _, status, usage = os.wait4(process.pid, 0)
        if os.waitstatus_to_exitcode(status) not in (0, 1) or "Traceback" in text:
            sys.exit(f"{name} failed:\n{text[-2000:]}")
        cpu += usage.ru_utime + usage.ru_stime
        peak, lines = max(peak, usage.ru_maxrss), lines + text.count("\n")
    seconds = time.perf_counter() - start
    print(f"{name:12}{seconds:6.1f} s {cpu:6.1f} s of CPU {peak / 1e3:6.0f} MB {lines:7,} lines")
    return seconds


def speed(folder: Path, options: argparse.Namespace) -> None:
    a, b = fetch("onnx/model.onnx"), fetch("onnx/model_quantized.onnx")
    [batch], programs = batches(1), Path(sys.executable).parent
    np.savez(folder / "x.npz", **batch)
    ours = timed("graphtap", [programs / "graphtap", "diff", a, b, "-i", folder / "x.npz"])
    if options.alone:
        return
    from polygraphy.json import save_json

    save_json([batch], folder / "x.json")
    run, saved = [programs / "polygraphy", "run"], folder / "a.json"
    every = ["--onnxrt", "--onnx-outputs", "mark", "all", "--load-inputs", folder / "x.json"]
    theirs = timed(
        "Polygraphy",
        [*run, a, *every, "--save-outputs", saved],
        [*run, b, *every, "--load-outputs", saved],
    )
    print(f"graphtap takes {ours / theirs:.2f} of Polygraphy's time")


def outputs(path: str | Path, held_out: list[Batch]) -> np.ndarray:
    settings = onnxruntime.SessionOptions()
    settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(path, settings)
    return np.concatenate([session.run(None, batch)[0] for batch in held_out])


def left_in_float(folder: Path, options: argparse.Namespace) -> None:
    """The nodes are chosen on one batch, and the errors are measured on two others."""
    logging.disable(logging.WARNING)
    source, target = folder / "float.onnx", folder / "quantised.onnx"
    source.write_bytes(Path(fetch("onnx/model.onnx")).read_bytes())
    batch, *held_out = batches(3)
    expected = outputs(source, held_out)

    def error(excluded: list[str]) -> float:
        # Signed weights saturate on processors without VNNI.
        how = {"nodes_to_exclude": excluded, "weight_type": quantization.QuantType.QUInt8}
        if options.static:
            how |= {"activation_type": how["weight_type"], "op_types_to_quantize": ["MatMul"]}
            quantization.quantize_static(source, target, Calibration(batch), **how)
        else:
            quantization.quantize_dynamic(source, target, **how)
        return np.linalg.norm(outputs(target, held_out) - expected) / np.linalg.norm(expected)

    print(f"{'none':32}{error([]):.2%}", flush=True)
    found = gt.diff(source, target, batch)
    ranked, totals = found.nodes_to_exclude, {p.reference: p.total_error for p in found.pairs}
    tensors = {node.name: node.output[0] for node in onnx.load(source).graph.node}
    largest = sorted(ranked, key=lambda name: -totals.get(tensors[name], 0))
    print(f"{'the first five of graphtap':32}{error(ranked[:LEFT]):.2%}", flush=True)
    print(f"{'the five of largest total error':32}{error(largest[:LEFT]):.2%}", flush=True)
    random = np.random.default_rng(0)
    draws = [error(random.choice(sorted(ranked), LEFT, False).tolist()) for _ in range(DRAWS)]
    spread = f"{min(draws):.2%} to {max(draws):.2%} in {DRAWS} draws from {len(ranked)} nodes"
    print(f"{'five at random':32}{np.mean(draws):.2%} ({spread})")


def main() -> None:
    tasks = {"speed": speed, "float": left_in_float}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("task", choices=tasks)
    parser.add_argument("--alone", action="store_true", help="Leave Polygraphy out.")
    parser.add_argument("--static", action="store_true", help="Quantise to QDQ, with calibration.")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        tasks[options.task](Path(folder), options)


if __name__ == "__main__":
    main()
