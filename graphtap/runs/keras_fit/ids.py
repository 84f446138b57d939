"""Pairs each sample of a batch with its id, or refuses to."""

from __future__ import annotations

import os
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from graphtap.errors import InputError, listing
from graphtap.graph.facts import Array
from graphtap.runs.keras_fit.sources import KerasData

PHASES = ("train", "validation", "test", "predict")
_CARRY = (
    "Carry them in the data: add each sample's number to the dict of inputs, and give "
    '`ids=lambda inputs: [paths[i] for i in inputs["row"]]`.'
)
_ROWS_AT_ONCE = 256


def checked(ids: Any, nested: bool = False) -> Any:
    """`ids` with each sequence as a list."""
    if ids is None or isinstance(ids, str) or callable(ids):
        return ids
    if isinstance(ids, Mapping) and not nested:
        if unknown := [repr(phase) for phase in ids if phase not in PHASES]:
            raise InputError(f"there is no phase {listing(unknown)}. There are: {listing(PHASES)}.")
        return {phase: checked(own, nested=True) for phase, own in ids.items()}
    if isinstance(ids, Mapping | set | frozenset) or not hasattr(ids, "__len__"):
        raise InputError(
            "`ids` is a list with one for each sample, the key of an input that holds them, a "
            f"function of the inputs, or a dict of those by phase, not {ids!r:.60}."
        )
    return _plain(ids)


def _plain(ids: Any) -> list[Any]:
    def plain(item: Any) -> Any:
        item = item.item() if getattr(item, "size", None) == 1 else item
        return os.fsdecode(item) if isinstance(item, bytes | os.PathLike) else item

    return [plain(item) for item in (ids.tolist() if hasattr(ids, "tolist") else ids)]


def by_phase(ids: Any, data: Mapping[str, KerasData], is_split: bool) -> dict[str, Any]:
    """The ids of each phase. With `is_split`, validation has the last of the training arrays."""
    if isinstance(ids, Mapping):
        return {phase: ids.get(phase) for phase in data}
    if not isinstance(ids, list) or len(data) == 1:
        return dict.fromkeys(data, ids)
    train, validation = data["train"], data["validation"]
    if is_split and len(ids) == (train.count or 0) + (validation.count or 0):
        return {"train": ids[: train.count], "validation": ids[train.count :]}
    if train.given is validation.given:
        return dict.fromkeys(data, ids)
    if validation.count not in (None, len(ids)) and train.count in (None, len(ids)):
        return {"train": ids, "validation": None}
    alike = validation.count is None and train.batches and train.batches == validation.batches
    if train.count == len(ids) or (alike and train.count is None):
        raise InputError(
            f"{len(ids):,} ids could be those of the training or of the validation samples. Say "
            'which, as in `ids={"validation": paths}`.'
        )
    return {"train": None, "validation": ids}


class SampleIds:
    """The ids of the batches of one phase, in turn."""

    def __init__(self, ids: Any, data: KerasData, phase: str) -> None:
        self._ids, self._data, self._phase = ids, data, phase
        self._rows: _RowsByContent | None = None
        self._samples = self._batches = 0
        if not isinstance(ids, list):
            return
        if data.disorder and not data.arrays:
            raise InputError(
                f"ids cannot be paired with the {phase} data by their order, since "
                f"{data.disorder}. {_CARRY}"
            )
        if data.count not in (None, len(ids)):
            raise self._miscounted(f"{data.count:,}")

    def _miscounted(self, samples: str) -> InputError:
        return InputError(
            f"there are {len(self._ids):,} ids, and the {self._phase} data has {samples} samples."
        )

    def start_pass(self) -> None:
        self._samples = self._batches = 0

    def __call__(self, inputs: Mapping[str, Any], arrays: Sequence[Any], count: int) -> list[Any]:
        """The next batch's ids. `arrays` are its inputs, labels and weights, as in the data."""
        ids, data, start = self._ids, self._data, self._samples
        self._samples, self._batches = start + count, self._batches + 1
        if isinstance(ids, str) or callable(ids):
            return _carried(ids, inputs, count)
        rows: Sequence[int] = range(start, start + count)
        if data.arrays and data.disorder and all(isinstance(a, np.ndarray) for a in arrays):
            self._rows = self._rows or _RowsByContent(data.arrays, [a.dtype for a in arrays])
            rows = self._rows.find(arrays)
        elif data.shuffled and ids is None:
            return [None] * count
        elif data.shuffled:
            raise InputError(f"ids cannot follow sparse or ragged data when shuffled. {_CARRY}")
        elif ids is not None and data.count is None:
            self._check_count(count)
        return list(rows) if ids is None else [ids[row] for row in rows]

    def _check_count(self, size: int) -> None:
        """Raise as soon as it shows that data of an unknown length has another than the ids."""
        batches, wanted = self._data.batches, len(self._ids)
        if self._batches == batches and self._samples != wanted:
            raise self._miscounted(f"{self._samples:,}")
        if self._batches == 1 and batches and not (batches - 1) * size < wanted <= batches * size:
            raise self._miscounted(f"{batches:,} batches of {size:,}")
        if self._samples > wanted:
            raise self._miscounted("more")


def _carried(ids: str | Callable[[Any], Any], inputs: Mapping[str, Any], count: int) -> list[Any]:
    if isinstance(ids, str) and ids not in inputs:
        raise InputError(f"no input {ids!r} holds the ids. The inputs are: {listing(inputs)}.")
    found = _plain(np.ravel(inputs[ids]) if isinstance(ids, str) else ids(inputs))
    if len(found) != count:
        raise InputError(f"`ids` gave {len(found):,} ids for a batch of {count:,} samples.")
    return found


class _RowsByContent:
    """Finds the rows of shuffled samples in the user's arrays, by the samples' own bytes.

    So nothing depends on how Keras shuffles. Rows that are equal in every byte take turns.
    """

    def __init__(self, arrays: Sequence[Any], dtypes: Sequence[np.dtype[Any]]) -> None:
        self._rows: dict[int, deque[int]] = defaultdict(deque)
        for start in range(0, arrays[0].shape[0], _ROWS_AT_ONCE):
            parts = [_dense(array[start : start + _ROWS_AT_ONCE]) for array in arrays]
            parts = [part.astype(t, copy=False) for part, t in zip(parts, dtypes, strict=True)]
            for row, key in enumerate(_hashes(parts), start):
                self._rows[key].append(row)

    def find(self, arrays: Sequence[Array]) -> list[int]:
        found = []
        for key in _hashes(arrays):
            if not (rows := self._rows.get(key)):
                raise InputError(f"a batch has a sample that the arrays did not have. {_CARRY}")
            found.append(rows[0])
            rows.rotate(-1)
        return found


def _dense(part: Any) -> Array:
    if hasattr(part, "detach"):
        part = part.detach().cpu()
        part = part.float() if part.is_floating_point() and part.element_size() < 4 else part
    return np.asarray(part)


def _hashes(arrays: Sequence[Array]) -> Iterator[int]:
    def content(row: Array) -> Any:
        return tuple(_plain(row.ravel())) if row.dtype.kind in "OUS" else row.tobytes()

    for row in range(len(arrays[0])):
        yield hash(tuple(content(array[row : row + 1]) for array in arrays))
