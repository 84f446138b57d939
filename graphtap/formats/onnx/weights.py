"""Where the weights of an ONNX model are: in files beside it, or once in memory."""

from __future__ import annotations

import contextlib
import functools
import math
import os
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from graphtap.errors import GraphtapError, ModelError, byte_size
from graphtap.formats.files import head
from graphtap.graph.facts import Array
from graphtap.graph.rewrites.expose import is_native
from graphtap.graph.topology import all_graphs
from graphtap.support.memory import SpillFile

# Shape inference cannot read a weight that is lent, so small ones stay in the model.
_SMALLEST_LENT = 2**14
_LEAST_SPILLED = 2**25


class FileTensor(ir.ExternalTensor):
    """External data whose path graphtap has checked.

    onnx_ir's own check refuses the links that model caches and package stores are made of.
    """

    def __reduce__(self) -> tuple[Any, ...]:
        """A memory map cannot be pickled, so the copy finds its file anew."""
        named: dict[str, Any] = {"shape": self.shape, "name": self.name, "base_dir": self.base_dir}
        where = self.location, self.offset, self.length, self.dtype
        return functools.partial(FileTensor, **named), where

    def _check_path_containment(self) -> None:
        pass


def tensor_holders(graph: ir.Graph) -> Iterator[tuple[ir.TensorProtocol, ir.Value | ir.Node, str]]:
    """Each stored tensor, with the initializer that holds it, or its node and attribute name."""
    for inner in all_graphs(graph):
        for value in list(inner.initializers.values()):
            assert value.const_value is not None
            yield value.const_value, value, ""
        for node in inner:
            for attr in list(node.attributes.values()):
                if attr.type == ir.AttributeType.TENSOR:
                    yield attr.value, node, attr.name


def replace_tensor(holder: ir.Value | ir.Node, key: str, tensor: ir.TensorProtocol) -> None:
    if isinstance(holder, ir.Value):
        holder.const_value = tensor
    else:
        holder.attributes[key] = ir.AttrTensor(key, tensor)


def take_weights(graph: onnx.GraphProto) -> dict[str, Array]:
    """Move the large initializers out of a message, into read-only arrays."""
    arrays = {}
    for tensor in graph.initializer:
        dtype, count = ir.DataType(tensor.data_type), math.prod(tensor.dims)
        inline = tensor.data_location != onnx.TensorProto.EXTERNAL and isinstance(tensor.name, str)
        if inline and _lendable(dtype, count) and tensor.HasField("raw_data"):
            raw, needed = tensor.raw_data, count * dtype.numpy().itemsize
            if len(raw) != needed:
                raise ValueError(f"the weight {tensor.name!r} has {len(raw)} of {needed} bytes.")
            stored = dtype.numpy().newbyteorder("<")
            arrays[tensor.name] = np.frombuffer(raw, stored).reshape(tensor.dims)
            tensor.ClearField("raw_data")
    if sum(array.nbytes for array in arrays.values()) >= _LEAST_SPILLED:
        # The runtime makes its own copy of most weights, and ours then need not stay in memory.
        with contextlib.suppress(GraphtapError, OSError):
            spill = SpillFile()
            arrays = spill.get(spill.put(arrays))
    for array in arrays.values():
        array.flags.writeable = False
    return arrays


def _lendable(dtype: ir.DataType, count: int) -> bool:
    return count >= _SMALLEST_LENT and is_native(dtype) and dtype.numpy().kind in "fiu"


@contextlib.contextmanager
def lending(graph: ir.Graph) -> Iterator[dict[str, Array]]:
    """Let a runtime read large initializers from our memory, without a copy.

    Inside the context they are external tensors, and the arrays that it yields are their files.
    """
    lent = {
        name: tensor
        for name, value in graph.initializers.items()
        if type(tensor := value.const_value) is ir.Tensor
        and _lendable(tensor.dtype, tensor.size)
        and not value.is_graph_output()
        and not (flags := tensor.numpy().flags).writeable
        and flags.c_contiguous
        and flags.aligned
    }
    files = {f"lent-{i}": tensor.numpy() for i, tensor in enumerate(lent.values())}
    for file, (name, t) in zip(files, lent.items(), strict=True):
        stand_in = ir.ExternalTensor(file, 0, t.nbytes, t.dtype, shape=t.shape, name=name)
        graph.initializers[name].const_value = stand_in
    try:
        yield files
    finally:
        for name, tensor in lent.items():
            graph.initializers[name].const_value = tensor


def link_weights(graph: ir.Graph, path: Path | None, name: str) -> list[Path]:
    """Point external tensors at their real files, in place, and return those files.

    All get one base folder, since the runtime takes only one.
    """
    find = functools.cache(functools.partial(_find, path=path, name=name))
    external = [
        (tensor, holder, key, find(str(tensor.location)))
        for tensor, holder, key in tensor_holders(graph)
        if isinstance(tensor, ir.ExternalTensor)
    ]
    files = list(dict.fromkeys(file for *_, file in external))
    if not files:
        return []
    base = os.path.commonpath([file.parent for file in files])
    sizes = {file: file.stat().st_size for file in files}
    for tensor, holder, key, file in external:
        offset, count = tensor.offset or 0, math.prod(tensor.shape.numpy())
        length = (count * tensor.dtype.bitwidth + 7) // 8
        if offset < 0 or length < 0 or offset + length > sizes[file]:
            raise ModelError(
                f"the weights file {tensor.location} of {name} is truncated, or is another "
                f"model's: {tensor.name!r} ends at {byte_size(offset + length)}, but the file "
                f"has {byte_size(sizes[file])}."
            )
        location = file.relative_to(base).as_posix()
        linked = FileTensor(
            location,
            offset,
            length,
            tensor.dtype,
            shape=tensor.shape,
            name=tensor.name,
            base_dir=base,
        )
        replace_tensor(holder, key, linked)
    return files


def _find(location: str, path: Path | None, name: str) -> Path:
    if path is None:
        raise ModelError(f"{name} keeps its weights in {location!r}. Load it from its file.")
    leaves = f"the weights path {location!r} in {name} leaves the model's folder, and is not read."
    relative = os.path.normpath(location.replace("\\", "/"))
    if "\0" in location or PureWindowsPath(location).anchor or Path(relative).parts[:1] == ("..",):
        raise ModelError(leaves)
    folders = _folders(path)
    found = next(filter(os.path.exists, (folder / relative for folder in folders)), None)
    if found is None:
        raise ModelError(
            f"{name} keeps its weights in {location!r}, which is missing. "
            "Put that file in the model's folder."
        )
    # The Hugging Face cache links `snapshots/<commit>/<file>` to `blobs/<hash>`.
    caches = [up.parent / "blobs" for up in folders[0].parents if up.name == "snapshots"]
    real = found.resolve()
    if not any(real.is_relative_to(folder.resolve()) for folder in folders + caches):
        raise ModelError(f"{leaves} It is a link to {real}.")
    head(real, ModelError)
    return real


def _folders(path: Path) -> list[Path]:
    """The model's folder, and that of each link on the way to its real file."""
    folders = [path.parent.resolve()]
    while path.is_symlink():
        path = folders[-1] / path.readlink()
        folders.append(path.parent.resolve())
    return folders
