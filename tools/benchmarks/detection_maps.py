"""Whether a detection's map peaks in its own box, with several objects of one class in the picture.

    python -m tools.benchmarks.detection_maps [detector] [detr]

The detector with a YOLOv8 head sees drawn shapes, and DETR sees sheets with copies of one photo. As
a control, each box is also tried with the map of the next detection of its class. The cost is the
CPU time of the run that finds the detections and of making one map, once compiled, as a multiple of
a plain run's.
"""

from __future__ import annotations

import argparse
import time
from collections.abc import Iterator

import numpy as np
from PIL import Image

import graphtap as gt
from graphtap.analysis.saliency.cam import cam
from graphtap.analysis.saliency.detections import DetectedImage
from graphtap.analysis.saliency.explainer import Explainer
from graphtap.analysis.saliency.method_setup import set_up
from graphtap.analysis.saliency.targets import Target
from graphtap.inputs.examples import Example
from tools.benchmarks import pretrained

_SURE = 0.5
# The method was chosen on other sheets of the first photos, and on none of the further ones.
_PHOTOS = "astronaut.png chelsea.png coffee.png motorcycle_left.png"
_FURTHER_PHOTOS = "camera.png horse.png rocket.jpg clock_motion.png"


def shapes() -> Iterator[np.ndarray]:
    from tools.benchmarks.detector import pictures

    yield from pictures(40, seed=3)[0]


def sheets(size: int = 320) -> Iterator[np.ndarray]:
    folder, random = pretrained.photo_folder(), np.random.default_rng(0)
    for name in _PHOTOS.split() * 2 + _FURTHER_PHOTOS.split() * 3:
        photo, sheet = (
            Image.open(folder / name).convert("RGB"),
            Image.new("RGB", (size, size), "grey"),
        )
        for corner in random.permutation(4)[:3]:
            side = int(random.integers(size * 0.38, size * 0.48))
            sheet.paste(
                photo.resize((side, side)), (corner % 2 * size // 2, corner // 2 * size // 2)
            )
        yield pretrained.normalised(np.asarray(sheet)[None])[0]


def measure(path, images: np.ndarray) -> str:
    model, hits, controls, costs = gt.load(path), [], [], []
    example = Example({next(iter(model.inputs)): images})
    batch = Explainer(model, example, Target(next(iter(model.outputs))))
    for index in range(len(images)):
        image, start = DetectedImage.of(batch, index), time.process_time()
        image.explainer.outputs()
        plain, found = time.process_time() - start, image.found
        classes = found.classes[found.scores >= _SURE].tolist()
        for kind in (kind for kind in set(classes) if classes.count(kind) > 1):
            boxes, peaks = [], []
            for number in range(classes.count(kind)):
                [target] = image.targets(number, kind)
                image.explainer.aim(target)
                setup, start = set_up(image.explainer, None, None, True), time.process_time()
                heat = cam(setup).map[0]
                costs.append(1 + (time.process_time() - start) / plain)
                boxes.append(target.box)
                peaks.append(np.array(np.unravel_index(heat.argmax(), heat.shape))[::-1] + 0.5)
            hits += map(_holds, boxes, peaks)
            controls += map(_holds, boxes, np.roll(peaks, -1, 0))
    return (
        f"{sum(hits)} of {len(hits)} peaks in their box ({sum(controls)} in the control), at "
        f"{np.median(costs):.1f} plain runs"
    )


def _holds(box: np.ndarray, point: np.ndarray) -> bool:
    return bool((box[:2] <= point).all() and (point <= box[2:]).all())


def main() -> None:
    from tools.benchmarks.detector import detector_file

    cases = {"detector": (detector_file, shapes), "detr": (pretrained.detr, sheets)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="MODEL", help=", ".join(cases))
    for name in parser.parse_args().names or cases:
        file, images = cases[name]
        print(f"{name}: {measure(file(), np.stack(list(images())))}", flush=True)


if __name__ == "__main__":
    main()
