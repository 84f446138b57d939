"""What a running `fit`, `evaluate` or `predict` reads, and whether it does so in a known order."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import keras

from graphtap.errors import ModelError
from graphtap.formats.frameworks.internals import internal

_are_arrays = internal("keras.src.trainers.data_adapters.array_data_adapter.can_convert_arrays")
# Where each of Keras's adapters keeps the user's data.
_ADAPTED = ("_inputs", "py_dataset", "_dataset", "_dataloader")
# Parts of the names of tf.data's classes and operators.
_SHUFFLING = ("Shuffle", "Random", "DirectedInterleave")
_UNCHECKABLE = ("Filter", "IgnoreErrors", "GroupBy", "Generator", "Unique", "Snapshot", "Service")
_ONE_FOR_ONE = ("Prefetch", "Map", "Options", "Cache")


@dataclass(frozen=True)
class KerasData:
    """The data of one phase. `count` and `batches` are None where they are not known."""

    given: Any
    # If the data is arrays, those of the inputs, the labels and the sample weights.
    arrays: list[Any] | None = None
    count: int | None = None
    batches: int | None = None
    # Why a sample's place in a pass may not be its place in the data, if it may not.
    disorder: str = ""
    shuffled: bool = False


def running_loop(model: Any) -> Mapping[str, Any]:
    """The variables of the model's running `fit`, `evaluate` or `predict`.

    Keras tells a callback nothing of the data, not even whether it is shuffled.
    """
    frame = inspect.currentframe()
    while frame is not None:
        if "epoch_iterator" in (*frame.f_code.co_varnames, *frame.f_code.co_cellvars):
            variables = dict(frame.f_locals)
            if variables.get("self") is model:
                return variables
        frame = frame.f_back
    raise ModelError("the callback works only in Keras's own `fit`, `evaluate` and `predict`.")


def data_of_loop(loop: Mapping[str, Any]) -> KerasData:
    adapter = loop["epoch_iterator"].data_adapter
    held = next((vars(adapter)[name] for name in _ADAPTED if name in vars(adapter)), None)
    data = _described(held)
    if loop.get("shuffle") and (data.arrays or isinstance(held, keras.utils.PyDataset)):
        return replace(data, disorder="`fit` shuffles it unless `shuffle=False`", shuffled=True)
    if "steps_per_epoch" in loop and loop["epoch_iterator"].steps_per_epoch:
        reason = "with `steps_per_epoch`, an epoch may start anywhere in it"
        return replace(data, disorder=data.disorder or reason, shuffled=True)
    if vars(adapter).get("_num_data_shards", 1) > 1:
        return replace(data, disorder="each process reads a part of it", shuffled=True)
    return data


def validation_data_of(loop: Mapping[str, Any]) -> KerasData | None:
    given = loop.get("validation_data")
    return None if given is None else _described(given)


def _described(packed: Any) -> KerasData:
    x, y, weights = keras.utils.unpack_x_y_sample_weight(packed)
    kinds = {f"{base.__module__.partition('.')[0]}.{base.__name__}" for base in type(x).__mro__}
    if x is not None and _are_arrays((x, y)):
        arrays = [array for array in keras.tree.flatten((x, y, weights)) if array is not None]
        return KerasData(arrays[0], arrays, int(arrays[0].shape[0]))
    if isinstance(x, keras.utils.PyDataset):
        return _of_py_dataset(x)
    if "tensorflow.DatasetV2" in kinds:
        return _of_tf_dataset(x)
    if "torch.DataLoader" in kinds:
        return _of_data_loader(x)
    return KerasData(x, disorder="the order of such a source cannot be checked")


def _of_py_dataset(dataset: Any) -> KerasData:
    data, flag = KerasData(dataset, batches=dataset.num_batches), getattr(dataset, "shuffle", None)
    if flag and not callable(flag):
        return replace(data, disorder="the PyDataset has `shuffle` set", shuffled=True)
    if dataset.workers > 1 or dataset.use_multiprocessing:
        # Keras starts a pass with the batches that its workers read ahead in the last.
        return replace(
            data, disorder="a PyDataset's workers may start anywhere in it", shuffled=True
        )
    for hook in ("on_epoch_begin", "on_epoch_end") if flag is not False else ():
        if getattr(type(dataset), hook) is not getattr(keras.utils.PyDataset, hook):
            reason = f"the PyDataset's `{hook}` may shuffle it, and it has no `shuffle = False`"
            return replace(data, disorder=reason, shuffled=True)
    return data


def _of_data_loader(loader: Any) -> KerasData:
    import torch.utils.data

    sampler = getattr(loader.batch_sampler, "sampler", loader.sampler)
    plain = type(loader.batch_sampler) is torch.utils.data.BatchSampler
    if not (plain and loader.in_order and type(sampler) is torch.utils.data.SequentialSampler):
        return KerasData(loader, disorder="the DataLoader does not read in order", shuffled=True)
    return KerasData(loader, count=len(sampler), batches=len(loader))


def _of_tf_dataset(dataset: Any) -> KerasData:
    batches = int(dataset.cardinality())
    data = KerasData(dataset, None, _tf_count(dataset), batches if batches >= 0 else None)
    names = set(_tf_operations(dataset))
    if dataset.options().deterministic is False or _among(names, ("Unordered", *_SHUFFLING)):
        return replace(data, disorder="the tf.data pipeline shuffles it", shuffled=True)
    if _among(names, _UNCHECKABLE):
        reason = "the tf.data pipeline may drop or regroup samples, or reads a generator"
        return replace(data, disorder=reason)
    return data


def _among(names: set[str], parts: tuple[str, ...]) -> bool:
    return any(part in name for name in names for part in parts)


def _tf_parts(dataset: Any, method: str) -> list[Any]:
    """A data set's `_inputs` or `_functions`, for which tf.data has no public query."""
    return list(getattr(dataset, method)())


def _tf_operations(dataset: Any) -> Iterator[str]:
    """The names of a pipeline's stages, with those of the data sets that its functions make."""
    yield type(dataset).__name__
    if vars(dataset).get("_deterministic") == "false":
        yield "Unordered"
    for function in _tf_parts(dataset, "_functions"):
        operations = function.function.graph.get_operations()
        yield from (op.type for op in operations if "Dataset" in op.type or "Shuffle" in op.type)
    for inner in _tf_parts(dataset, "_inputs"):
        yield from _tf_operations(inner)


def _tf_count(dataset: Any) -> int | None:
    """The number of samples, if the pipeline ends by batching a known number of them."""
    while _among({type(dataset).__name__}, _ONE_FOR_ONE) and "Flat" not in type(dataset).__name__:
        (dataset,) = _tf_parts(dataset, "_inputs")
    if not type(dataset).__name__.endswith("BatchDataset"):
        return None
    count = int(_tf_parts(dataset, "_inputs")[0].cardinality())
    return count if count >= 0 else None
