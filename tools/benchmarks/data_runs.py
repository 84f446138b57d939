"""Measures a run over image files: its rate, its memory, and what it loses when it is killed.

    python -m tools.benchmarks.data_runs [rate] [memory] [kills] [--resnet FILE]

It downloads ResNet-50 unless it is given one. Memory and kills use a tiny model, beside which any
growth stands out. Linux only.
"""

import argparse
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnxruntime
from PIL import Image

import graphtap as gt
from tools.benchmarks.measuring import GRAPHTAP, ROOT, check_same, hardware, whole
from tools.benchmarks.networks import resnet_file

FILES, BATCH, KILLS = 1000, 32, 20
EXTRACT = [*GRAPHTAP, "extract", ROOT / "models" / "cnn.onnx", "--reduce", "mean"]


def write_photos(folder: Path) -> None:
    """JPEG files of ImageNet's usual size, in pixels and in bytes."""
    generator = np.random.default_rng(0)
    coarse = Image.fromarray(generator.integers(0, 216, (40, 40, 3), np.uint8))
    scene = np.asarray(coarse.resize((1000, 1000), Image.Resampling.BICUBIC)).clip(0, 215)
    scene = Image.fromarray(scene + generator.integers(0, 40, scene.shape, np.uint8))
    for number, (x, y) in enumerate(generator.integers(0, 500, (FILES, 2))):
        path = folder / str(number % 10) / f"{number}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        scene.crop((x, y, x + 500, y + 375)).save(path, quality=95)


def prepared(path: str) -> np.ndarray:
    image = Image.open(path).resize((341, 256), Image.Resampling.BILINEAR).crop((58, 16, 282, 240))
    pixels = (np.asarray(image) / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    return pixels.transpose(2, 0, 1).astype(np.float32)


def clocks(function) -> np.ndarray:
    """Seconds on the wall and on the processor."""
    start = np.array([time.perf_counter(), time.process_time()])
    function()
    return np.array([time.perf_counter(), time.process_time()]) - start


def rate(options: argparse.Namespace) -> None:
    """From listing the folder to the last shard, against ONNX Runtime alone on ready arrays."""
    model = options.resnet or resnet_file()
    session = onnxruntime.InferenceSession(model)
    x = np.stack([prepared(path) for path in gt.dataset("photos").ids[:BATCH]])
    name, tap = session.get_inputs()[0].name, gt.load(model).tap("op:GlobalAveragePool")
    logits, seen = session.run(None, {name: x}), []
    tap(x)

    def bare_half() -> None:
        for start in range(0, FILES // 2, BATCH):
            session.run(None, {name: x[: FILES // 2 - start]})

    def stored() -> None:
        data = gt.dataset("photos", preprocess="imagenet", batch_size=BATCH)
        tap.run(data, out="features", callbacks=lambda batch: seen.append(batch.predictions))

    before, ours, after = map(clocks, (bare_half, stored, bare_half))
    bare = before + after
    check_same("logits", seen[:1], logits, 1e-4)
    print(f"  bare {FILES / bare[0]:.1f} images/s, graphtap {FILES / ours[0]:.1f}")
    print(f"  {bare[0] / ours[0]:.1%} of the rate; by processor time, {bare[1] / ours[1]:.1%}")


def memory(options: argparse.Namespace) -> None:
    """The command's peak resident size, with ten times the files."""
    for path in Path("photos").rglob("*.jpg"):
        Path("many", path.parent.name).mkdir(parents=True, exist_ok=True)
        for copy in range(10):
            os.link(path, Path("many", path.parent.name, f"{copy}-{path.name}"))
    commands = {
        folder: [*EXTRACT, "--data", folder, "-o", f"{folder}.run", "--save-metrics", "all.csv"]
        for folder in ("photos", "many")
    }
    (_, few), (_, many) = whole(commands).values()
    print(f"  {few / 1e6:.1f} MB at {FILES:,} files, {many / 1e6:.1f} MB at {10 * FILES:,}")
    print(f"  {many / few - 1:+.1%}")


def shards(folder: str) -> dict[Path, tuple[int, int]]:
    """What tells each stored batch's file from one that was written again."""
    found = ((path, path.stat()) for path in Path(folder).glob("shards/[0-9]*.safetensors"))
    return {path: (status.st_ino, status.st_mtime_ns) for path, status in found}


def contents(folder: str) -> dict[str, bytes]:
    files = [*Path(folder).glob("shards/*.safetensors"), Path(folder, "manifest.json")]
    return {path.name: path.read_bytes() for path in files}


def kills(options: argparse.Namespace) -> None:
    """SIGKILL at random moments, a quarter of them during the start, against an unbroken run."""

    def start(out: str) -> subprocess.Popen:
        more = ["--data", "photos", "--batch-size", "4", "-o", out, "--save-metrics", f"{out}.csv"]
        quiet = subprocess.DEVNULL
        return subprocess.Popen([*EXTRACT, *more], stdout=quiet, stderr=quiet)

    def wait_for(child: subprocess.Popen, out: str, batches: int) -> None:
        while child.poll() is None and len(shards(out)) < batches:
            time.sleep(0.01)

    began, child = time.perf_counter(), start("unbroken")
    wait_for(child, "unbroken", 1)
    startup = time.perf_counter() - began
    child.wait()
    chance, kept, redone, hit = random.Random(0), {}, 0, 0
    for number, batches in enumerate(sorted(chance.sample(range(1, FILES // 5), KILLS))):
        child = start("killed")
        if number % 4:
            wait_for(child, "killed", max(batches, len(kept) + 1))
        time.sleep(chance.uniform(0, 0.02) if number % 4 else chance.uniform(0.5, 1) * startup)
        child.kill()
        hit += child.wait() == -signal.SIGKILL
        redone += len(kept.items() - (kept := shards("killed")).items())
    start("killed").wait()
    redone += len(kept.items() - shards("killed").items())
    store = gt.open("killed").complete and contents("killed") == contents("unbroken")
    table = Path("killed.csv").read_bytes() == Path("unbroken.csv").read_bytes()
    print(f"  {hit} kills; stored batches lost or written again: {redone}")
    print(f"  the same bytes as an unbroken run: store {store}, metrics {table}")
    if redone or hit < KILLS or not (store and table):
        sys.exit(1)


def main() -> None:
    parts = {part.__name__: part for part in (rate, memory, kills)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of: {', '.join(parts)}")
    parser.add_argument("--resnet", type=os.path.abspath, metavar="FILE")
    options = parser.parse_args()
    if unknown := set(options.names) - set(parts):
        parser.error(f"there is no benchmark {', '.join(unknown)}")
    print(hardware())
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        write_photos(Path("photos"))
        size = np.mean([path.stat().st_size for path in Path("photos").rglob("*.jpg")])
        print(f"JPEG files of 500×375 pixels and {size / 1000:.0f} kB")
        for name in options.names or parts:
            print(f"\n{name}: {parts[name].__doc__}", flush=True)
            parts[name](options)


if __name__ == "__main__":
    main()
