"""The labels of detection: COCO's JSON, a folder of YOLO's text files, or boxes from Python."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from graphtap.datasets.sources.label_tables import RowFinder
from graphtap.datasets.sources.labels import Boxes, Labels
from graphtap.datasets.sources.tables import TextTable
from graphtap.errors import InputError
from graphtap.formats.text_file import read_text
from graphtap.graph.facts import Array
from graphtap.inputs import feeds
from graphtap.inputs.image_files import IMAGE_SUFFIXES


def read(given: Any, files: Sequence[str] | None) -> Labels | None:
    """The boxes of each sample, or None if `given` holds labels of another kind."""
    if not isinstance(given, str | os.PathLike):
        is_list = isinstance(given, list | tuple) and len(given) > 0
        if is_list and all(isinstance(item, Mapping) and "boxes" in item for item in given):
            return Labels(boxes=Boxes([_of_dict(item) for item in given]))
        return None
    path = Path(given)
    if files is None:
        return None
    if path.suffix.lower() == ".json" and path.is_file():
        return _coco(path, files)
    if path.is_dir() and any(path.rglob("*.txt")):
        has_masks = any(p.suffix.lower() in (*IMAGE_SUFFIXES, ".npy") for p in path.rglob("*"))
        beside_images = Path(files[0]).absolute().is_relative_to(path.absolute())
        return _yolo(path, files) if beside_images or not has_masks else None
    return None


def _of_dict(item: Mapping[str, Any]) -> Array:
    """The rows of a target as torchvision has it: `boxes` as corners in pixels, and `labels`."""
    boxes = np.asarray(feeds.as_array(item["boxes"], "`boxes`"), np.float64)
    count = boxes.size // 4
    classes, crowds = (np.ravel(item.get(key, np.zeros(count))) for key in ("labels", "iscrowd"))
    if boxes.size % 4 or len(classes) != count or (count and classes.dtype.kind not in "fiu"):
        raise InputError(
            "`boxes` has rows of x1, y1, x2, y2, and `labels` a class number for each."
        )
    return np.column_stack([boxes.reshape(-1, 4), classes, crowds])


def _coco(path: Path, files: Sequence[str]) -> Labels | None:
    try:
        data = json.loads(read_text(path)[0])
    except ValueError:
        return None
    if not isinstance(data, dict) or "annotations" not in data:
        return None
    try:
        names = dict(sorted((c["id"], str(c["name"])) for c in data["categories"]))
        numbers = {category: number for number, category in enumerate(names)}
        rows: dict[Any, list[list[float]]] = {image["id"]: [] for image in data["images"]}
        for item in data["annotations"]:
            x, y, width, height = map(float, item["bbox"])
            kind = numbers[item["category_id"]], item.get("iscrowd", 0)
            rows[item["image_id"]].append([x, y, x + width, y + height, *kind])
        listed = [image["file_name"] for image in data["images"]]
    except (LookupError, TypeError, ValueError) as cause:
        raise InputError(f"{path} is not in COCO's format for boxes: {cause!r:.80}.") from cause
    find = RowFinder(TextTable(path, {"": listed}, list(range(1, len(listed) + 1))), "")
    own = (rows[data["images"][find(file, is_file=True)]["id"]] for file in files)
    arrays = [np.array(found, np.float64).reshape(-1, 6) for found in own]
    return Labels(boxes=Boxes(arrays, names=tuple(names.values()), ids=tuple(names)))


def _yolo(folder: Path, files: Sequence[str]) -> Labels:
    """An image without a file has no objects, as in YOLO's own data sets."""
    root = os.path.commonpath([os.path.dirname(os.path.abspath(file)) for file in files])
    paths = [(folder / os.path.relpath(file, root)).with_suffix(".txt") for file in files]
    if not (found := sum(path.is_file() for path in paths)):
        raise InputError(f"{folder} has no file of boxes for any image, such as {paths[0]}.")
    arrays = [_yolo_rows(path) if path.is_file() else np.zeros((0, 6)) for path in paths]
    notes = [f"Images with no file in {folder}, and so no objects: {len(paths) - found:,}."]
    return Labels(boxes=Boxes(arrays, relative=True), notes=notes if found < len(paths) else [])


def _yolo_rows(path: Path) -> Array:
    rows = []
    for number, line in enumerate(read_text(path)[0].split("\n"), 1):
        if not line.strip():
            continue
        try:
            kind, x, y, width, height = map(float, line.split())
            if kind % 1 or kind < 0 or not all(-0.5 <= n <= 1.5 for n in (x, y, width, height)):
                raise ValueError(line)
        except ValueError:
            raise InputError(
                f"{path}, line {number} is not a class number and a box's centre, width and "
                "height, as shares of the image."
            ) from None
        rows.append([x - width / 2, y - height / 2, x + width / 2, y + height / 2, kind, 0])
    return np.array(rows, np.float64).reshape(-1, 6)
