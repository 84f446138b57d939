"""A loaded model in a form that can be pickled: for Dask's workers, `Model` and `Tap`.

A graph is too deep to pickle. A model from a file travels as its path and a fingerprint, and any
other as its contents.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from graphtap.datasets import fingerprints
from graphtap.engines import Runtime
from graphtap.engines.onnxruntime.type_oracle import oracle
from graphtap.errors import InputError, ModelError
from graphtap.formats.onnx import reading, writing
from graphtap.formats.onnx.weights import FileTensor, tensor_holders
from graphtap.formats.source import Source

# What a source knows that its graph does not hold.
_KEPT = ("name", "notes", "defaults", "sizes")
_SAVE = "Save it with `model.save`, and load it from that file."


@dataclass(frozen=True)
class PortableSource:
    """Reads a model again, in any process, and refuses it if its files have changed."""

    read: Callable[[], Source]
    fingerprint: Callable[[Source], str | None]
    expected: str | None

    def load(self) -> Source:
        source = self.read()
        if self.fingerprint(source) != self.expected:
            raise InputError(
                f"{source.name} is not the model that was sent or pickled. Its files must be the "
                "same, and be read by the same version of graphtap."
            )
        return source


def portable(
    source: Source, runtime: Runtime, scratch: Callable[[], Path] | None = None
) -> PortableSource:
    """A model that no message can hold is written to the folder that `scratch` makes."""
    if source.origin is not None:
        return PortableSource(source.origin, _of_graph, _of_graph(source))
    # Only the lowered graph of an MXNet model is ONNX.
    model = source.model if source.native is None else source.standard
    kept = {name: getattr(source, name) for name in _KEPT}
    kept["files"] = [path.absolute() for path in source.files]
    if writing.stored_bytes(model, external=False) <= writing.INLINE_LIMIT:
        folder = next((Path(tensor.base_dir) for tensor in _in_files(source)), None)
        content = writing.to_proto(model).SerializeToString()
        read = functools.partial(_from_bytes, content, folder, runtime, kept)
        return PortableSource(read, _of_weight_files, _of_weight_files(source))
    if scratch is None:
        raise InputError(f"{source.name} is too large to pickle. {_SAVE}")
    path = scratch() / "model.onnx"
    writing.write(model, path)
    return PortableSource(functools.partial(_from_file, path, runtime, kept), _unchecked, None)


def _from_bytes(
    content: bytes, folder: Path | None, runtime: Runtime, kept: dict[str, Any]
) -> Source:
    name, path = kept["name"], None if folder is None else folder / "model.onnx"
    proto = reading.parse(content, name)
    return replace(reading.read_proto(proto, name, path, oracle(runtime)), **kept)


def _from_file(path: Path, runtime: Runtime, kept: dict[str, Any]) -> Source:
    if not path.exists():
        raise InputError(
            f"{kept['name']} is too large to send, and its copy {path} cannot be seen. {_SAVE}"
        )
    return replace(reading.read_file(path, oracle(runtime)), **kept)


def _in_files(source: Source) -> list[FileTensor]:
    held = (tensor for tensor, *_ in tensor_holders(source.standard.graph))
    return [tensor for tensor in held if isinstance(tensor, FileTensor)]


def _of_graph(source: Source) -> str | None:
    # A symbol without weights refuses to give them.
    with contextlib.suppress(ModelError):
        return fingerprints.of_graph(source.model.graph)
    return None


def _of_weight_files(source: Source) -> str:
    paths = sorted({str(tensor.path) for tensor in _in_files(source)})
    return fingerprints.digest(map(fingerprints.contents, paths))


def _unchecked(source: Source) -> None:
    """The fingerprint of a copy that graphtap has just written."""
