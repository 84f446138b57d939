"""The callbacks that come with graphtap."""

from __future__ import annotations

import colorsys
import contextlib
import csv
import os
import urllib.parse
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import filelock
import numpy as np

from graphtap.datasets.fingerprints import digest
from graphtap.datasets.model_fit import check_classes
from graphtap.errors import InputError
from graphtap.formats.csv_file import cell, encoded
from graphtap.formats.files import atomic, check_writable, real_path, writing_to
from graphtap.graph.facts import Array
from graphtap.graph.layers.selection import Patterns
from graphtap.inputs import masks
from graphtap.plan import IGNORED_LABEL
from graphtap.runs.batch import Batch, FileCallback, PictureCallback, RunInfo
from graphtap.runs.outputs import check_outputs
from graphtap.runs.scorer import SampleMetrics, Scorer

if TYPE_CHECKING:
    from PIL import Image

__all__ = ["SaveMasks", "SaveMetrics", "keras"]

_COLUMNS = ["batch", "id", "label", "prediction", "confidence", "loss", "iou"]
_TRAINING = ["phase", "epoch"]
_LONGEST_LIST = 64
_OVERLAY = ".overlay.png"


def keras(
    *callbacks: Any, ids: Any = None, select: Patterns | None = None, phases: Patterns | None = None
) -> Any:
    """A Keras callback that gives `callbacks` each batch of `fit`, `evaluate` or `predict`.

    `ids` is a list with one for each sample, the key of an input that holds them, a function of the
    inputs, or a dict of those by phase. `select` chooses the layers whose outputs a batch has.
    `phases` are those to watch, of "train", "validation", "test" and "predict"; by default, all.
    """
    from graphtap.runs.keras_fit.callback import BatchCallback

    return BatchCallback(callbacks, ids, select, phases)


class SaveMetrics(FileCallback):
    """Writes a row for each sample to a CSV file: label, prediction, confidence, loss and IoU."""

    needs: Sequence[str] = ("predictions", "labels", "loss")

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).absolute()

    def on_start(self, info: RunInfo) -> None:
        if info.source is not None:
            check_classes(info.data, info.source)
        self._info, self._scorer = info, Scorer(info)
        self.needs = [*SaveMetrics.needs, *(["inputs"] if self._scorer.mask else [])]
        check_writable(self.path)
        check_outputs([self.path], filter(None, [info.source]), info.data)
        with self._locked():
            batches: set[int] = set()
            if self.path.exists() and self.path.stat().st_size:
                self._keep_stored(batches)
        if any(batch in info.shard and batch not in batches for batch in info.stored):
            info.notes.append(f"{self.path.name} has no rows for some batches stored earlier.")

    def _keep_stored(self, batches: set[int]) -> None:
        """Drop the rows that this job is about to write again, and list the batches that stay."""
        info = self._info
        with self.path.open(encoding="utf-8-sig", errors="replace", newline="") as old:
            header = old.readline(200).rstrip("\r\n").split(",")
            if header not in (_COLUMNS, _COLUMNS + _TRAINING):
                raise InputError(f"{self.path} is not a file of metrics. Choose another name.")
            with atomic(self.path) as partial, partial.open("wb") as new:
                for row in csv.reader(line for line in old if line.endswith("\n")):
                    if len(row) != len(header) or not row[0].isdecimal():
                        continue
                    if (batch := int(row[0])) in info.stored or batch not in info.shard:
                        new.write(encoded([row], None if batches else header))
                        batches.add(batch)

    def on_batch(self, batch: Batch) -> None:
        training = [] if batch.epoch is None else [batch.phase, batch.epoch]
        rows = [
            [batch.index, cell(sample_id), *self._cells(sample_metrics), *training]
            for sample_id, sample_metrics in zip(batch.ids, self._scorer(batch), strict=True)
        ]
        header = _COLUMNS + _TRAINING if training else _COLUMNS
        with self._locked(), self.path.open("ab", buffering=0) as file:
            start = file.tell()
            try:
                content = memoryview(encoded(rows, None if start else header))
                while content:
                    content = content[file.write(content) :]
                # The batch is about to count as stored.
                os.fsync(file.fileno())
            except OSError:
                file.truncate(start)
                raise

    def on_end(self, info: RunInfo) -> None:
        info.notes += [f"In {self.path.name}: {note}" for note in self._scorer.notes]

    def _cells(self, sample_metrics: SampleMetrics) -> list[str]:
        names = self._scorer.names
        label = sample_metrics.label
        if np.size(label) == 1 and label == IGNORED_LABEL:
            label = None
        shown = [
            _label_cell(label, names),
            _label_cell(
                sample_metrics.prediction, names if len(names) == sample_metrics.classes else ()
            ),
        ]
        return [
            *shown,
            *map(cell, (sample_metrics.confidence, sample_metrics.loss, sample_metrics.iou)),
        ]

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        """Hold the file's lock, since the jobs of an array share the file."""
        file = real_path(self.path)
        lock = filelock.FileLock(file.with_name(f".{file.name}.lock"))
        with (
            writing_to(self.path),
            lock if self._info.shard.count > 1 else contextlib.nullcontext(),
        ):
            yield


def _label_cell(value: Any, names: Sequence[str]) -> str:
    """A cell with a class, a number, a short list of them, or the classes in a mask."""
    array = np.asarray(value).squeeze()
    if array.ndim > 1 or array.size > _LONGEST_LIST:
        if array.dtype.kind not in "iub":
            return ""
        array = np.setdiff1d(array, [IGNORED_LABEL])
    items = [
        names[int(item)] if isinstance(item, np.integer) and 0 <= item < len(names) else item
        for item in array.reshape(-1)
    ]
    if len(items) == 1:
        return cell(items[0])
    return cell(" ".join(item if isinstance(item, str) else cell(item) for item in items))


class SaveMasks(PictureCallback):
    """Paints each predicted mask over its image, and saves that in a folder. Class 0 is clear."""

    needs: Sequence[str] = ("predictions", "inputs")

    def __init__(self, folder: str | os.PathLike[str], opacity: float = 0.5) -> None:
        if not 0 <= opacity <= 1:
            raise InputError(f"opacity is from 0 to 1, not {opacity!r}.")
        self.folder, self.opacity = Path(folder).absolute(), opacity

    def on_start(self, info: RunInfo) -> None:
        self._scorer, data = Scorer(info), info.data
        self._root, self._picture = None, None
        if data.preparation.kind == "files" and data.given_ids is None:
            folders = {os.path.dirname(path) for path in data.ids}
            self._root = os.path.commonpath([os.path.abspath(folder) for folder in folders])
            # What a function does to an image is not known, so the mask lies over its result.
            if not data.preparation.function and not any(
                p.lower().endswith(".npy") for p in data.ids
            ):
                self._picture = info.picture
        self.needs = ("predictions",) if self._picture else SaveMasks.needs
        # Only a picture that is there already can be an input.
        earlier = {real_path(path) for path in self.folder.rglob(f"*{_OVERLAY}")}
        check_outputs([*earlier], filter(None, [info.source]), data, pictures=[self.folder])

    def on_batch(self, batch: Batch) -> None:
        outputs = self._scorer.outputs(batch)
        for position, (sample_id, output) in enumerate(zip(batch.ids, outputs, strict=True)):
            with np.errstate(all="ignore"):
                mask = np.asarray(self._scorer.of_sample(output, is_mask=True).prediction)
            if mask.ndim != 2:
                raise InputError(
                    f"the first output, {batch.first_output!r}, is not a mask: a sample's has "
                    f"shape {list(np.shape(output))}."
                )
            picture = (
                self._picture(sample_id) if self._picture else _picture_of_input(batch, position)
            )
            stage = "" if batch.epoch is None else f"{batch.phase}-{batch.epoch}"
            name = f"batch {batch.index}-{position}" if sample_id is None else self._name(sample_id)
            path = self.folder / stage / f"{name}{_OVERLAY}"
            with writing_to(path.parent):
                path.parent.mkdir(parents=True, exist_ok=True)
            # A resumed run may write it again, which also mends one that was cut short.
            with writing_to(path), path.open("wb") as file:
                _overlay(picture, mask, self.opacity).save(file, "PNG", compress_level=1)

    def _name(self, sample_id: Any) -> str:
        if self._root is not None:
            return os.path.relpath(str(sample_id), self._root)
        name = urllib.parse.quote(str(sample_id), safe=" ", errors="backslashreplace")
        return name if len(name) < 200 else f"{name[-150:]}-{digest(name)}"


def _picture_of_input(batch: Batch, position: int) -> Image.Image:
    """One sample's input as a picture, stretched to the range from black to white."""
    from PIL import Image

    given = (value[position] for value in (batch.inputs or {}).values() if _rows(value) > position)
    pixels = np.nan_to_num(np.squeeze(max(given, key=np.size)).astype(np.float32))
    if pixels.ndim == 3:
        pixels = pixels if pixels.shape[2] < pixels.shape[0] else np.moveaxis(pixels, 0, 2)
        pixels = pixels[..., :3] if pixels.shape[2] > 2 else pixels[..., 0]
    if pixels.ndim not in (2, 3):
        raise InputError("the model's input is not an image, so no mask can be painted over it.")
    pixels = (pixels - pixels.min()) / (np.ptp(pixels) or 1)
    return Image.fromarray(np.rint(pixels * 255).astype(np.uint8)).convert("RGB")


def _rows(value: Any) -> int:
    return len(value) if isinstance(value, list) or np.ndim(value) else 0


def _overlay(picture: Image.Image, mask: Array, opacity: float) -> Image.Image:
    from PIL import Image

    classes, indices = np.unique(mask, return_inverse=True)
    # Steps of the golden ratio keep the hues of neighbouring classes far apart.
    hues = ((int(number) - 1) * 0.618034 % 1 for number in classes)
    palette = np.rint([[*colorsys.hsv_to_rgb(hue, 1, 1), opacity] for hue in hues] * np.array(255))
    palette[classes == 0] = 0
    layer = palette.astype(np.uint8)[masks.resized(indices.reshape(mask.shape), picture.size[::-1])]
    return Image.alpha_composite(picture.convert("RGBA"), Image.fromarray(layer)).convert("RGB")
