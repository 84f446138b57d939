"""Compares gradients with PyTorch's on pretrained models, and prints the table for the docs.

python -m tools.coverage.pretrained_gradients [--exporter dynamo|tracer] [MODEL...]
"""

import argparse
import importlib.util
import sys
import tempfile
from pathlib import Path

import numpy as np
import transformers
from huggingface_hub import hf_hub_download

import graphtap as gt
from harness.architectures import ARCHITECTURES, EXPORTERS, KINDS, compare


def silence():
    """Whether every gradient of silero-vad is finite on silence, where it takes Sqrt of 0."""
    package = importlib.util.find_spec("silero_vad")
    if package is None:
        sys.exit("silero-vad is missing. Run `pip install --no-deps silero-vad`.")
    feeds = {
        "input": np.zeros((1, 576), np.float32),
        "state": np.zeros((2, 1, 128), np.float32),
        "sr": np.array(16000),
    }
    path = Path(package.origin).parent / "data" / "silero_vad.onnx"
    grads = gt.extract(path, feeds, grad="output", grad_parameters="*").grads
    finite = sum(bool(np.isfinite(g).all()) for g in grads.values())
    print(f"\nsilero-vad on silence: {finite} of {len(grads)} gradients are finite.")
    return finite == len(grads)


def quantised():
    """Whether quantised MiniLM's gradient at the embeddings points as the float model's does."""
    text = "A backward graph gives the gradient at every node of a model."
    feeds = transformers.AutoTokenizer.from_pretrained(ARCHITECTURES["MiniLM"].repository)([text])
    feeds = {name: np.array(ids) for name, ids in feeds.items()}
    cotangent = np.random.default_rng(0).standard_normal((*feeds["input_ids"].shape, 384), "f4")
    a, b = (
        gt.extract(
            hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{name}.onnx"),
            feeds,
            select="embeddings",
            grad={"last_hidden_state": cotangent},
        )
        .backward_output["embeddings"]
        .get_value()
        for name in ("model", "model_quantized")
    )
    cosine = np.vdot(a, b) / np.linalg.norm(a) / np.linalg.norm(b)
    print(f"\nQuantised MiniLM: a cosine of {cosine:.3f} with the float model's gradient.")
    return cosine > 0.9


OTHERS = {"silero-vad": silence, "quantised": quantised}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--exporter", choices=EXPORTERS)
    parser.add_argument("models", nargs="*", help=", ".join([*ARCHITECTURES, *OTHERS]))
    arguments = parser.parse_args()
    if unknown := set(arguments.models) - {*ARCHITECTURES, *OTHERS}:
        parser.error(f"there is no model {min(unknown)}")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    models, passed = arguments.models or [*ARCHITECTURES, *OTHERS], True
    print(f"| Model | Exporter | {' | '.join(map(str.title, KINDS))} | Tensors |\n|{' --- |' * 6}")
    for name in (name for name in models if name in ARCHITECTURES):
        network = ARCHITECTURES[name].network()
        for exporter in [arguments.exporter] if arguments.exporter else EXPORTERS:
            with tempfile.TemporaryDirectory() as folder:
                errors, absent = compare(ARCHITECTURES[name], network, exporter, folder)
            cells = [
                f"{e.graphtap:.1e} ({e.pytorch:.1e}){'' if e.passes else ' FAILS'}"
                for e in errors.values()
            ]
            counts = " + ".join(str(e.count) for e in errors.values())
            folded = f", {len(absent)} folded away" if absent else ""
            print(f"| {name} | {exporter} | {' | '.join(cells)} | {counts}{folded} |", flush=True)
            passed &= all(e.passes for e in errors.values())
    for name in (name for name in models if name in OTHERS):
        passed &= OTHERS[name]()
    return not passed


if __name__ == "__main__":
    sys.exit(main())
