"""The file that one run is saved in. `docs/files.md` gives the format."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from graphtap.errors import InputError
from graphtap.formats import array_file
from graphtap.formats.encoding import Encoder, decode
from graphtap.formats.files import check_writable
from graphtap.graph.facts import Array
from graphtap.graph.layers.outline import Layer
from graphtap.support.notes import Note, NoteKind, of_kind

FORMAT, VERSION = "graphtap-result", 1
GRAD = "grad:"


@dataclass
class Stored:
    """The contents of a result file."""

    values: Mapping[str, Any]
    grads: Mapping[str, Any]
    outputs: Mapping[str, Any] = field(default_factory=dict)
    notes: Sequence[str] = ()
    loss: Array | None = None
    reduce: str | None = None
    layers: Mapping[str, Layer] = field(default_factory=dict)
    sent_back: Mapping[tuple[str, str], Any] = field(default_factory=dict)
    parameters: Mapping[str, Any] = field(default_factory=dict)
    aliases: Mapping[str, str] = field(default_factory=dict)


def write(stored: Stored, path: Path, sources: Iterable[Path] = ()) -> None:
    check_writable(path, sources)
    encoder = Encoder(npz=path.suffix.lower() == ".npz")
    # Tensors get the first pick of keys, so that nothing else can take a tensor's name.
    keys = {name: encoder.key(name) for name in stored.values}
    values = {name: encoder.encode(value, keys[name]) for name, value in stored.values.items()}
    grads = {name: encoder.encode(g, encoder.key(GRAD + name)) for name, g in stored.grads.items()}
    written = {id(stored.values[name]): record for name, record in values.items()}
    written |= {id(stored.grads[name]): record for name, record in grads.items()}

    def once(value: Any, key: str) -> Any:
        if id(value) not in written:
            written[id(value)] = encoder.encode(value, encoder.key(key))
        return written[id(value)]

    present = {*stored.values, *stored.grads}
    header = {
        "format": FORMAT,
        "version": VERSION,
        "values": _listed(values, ""),
        "grads": _listed(grads, GRAD),
        "outputs": [[name, once(y, f"output:{name}")] for name, y in stored.outputs.items()],
        "sent_back": [
            [*key, once(g, f"partial_grad:{key[1]}")] for key, g in stored.sent_back.items()
        ],
        "loss": once(stored.loss, "loss"),
        "reduce": stored.reduce,
        "notes": list(stored.notes),
        "layers": [
            [layer.path, layer.type, layer.inputs, layer.outputs]
            + ([layer.parameters, layer.children] if stored.parameters else [])
            for layer in stored.layers.values()
            if stored.parameters or not present.isdisjoint(layer.inputs + layer.outputs)
        ],
    }
    if aliases := {alias: name for alias, name in stored.aliases.items() if name in present}:
        header["aliases"] = aliases
    if on_modes := of_kind(stored.notes, NoteKind.MODE):
        header["mode_notes"] = on_modes
    if stored.parameters:
        header["parameters"] = [
            [path, encoder.encode(weight, encoder.key(f"parameter:{path}"))]
            for path, weight in stored.parameters.items()
        ]
    # Waiting for the disk is worth it only where a power cut could cost an earlier file.
    array_file.write(encoder.arrays, path, header, sync=path.exists())


def _listed(records: Mapping[str, Any], prefix: str) -> list[Any]:
    return [name if record == prefix + name else [name, record] for name, record in records.items()]


def _layer(
    path: str, kind: str, inputs: Any, outputs: Any, weights: Any = (), below: Any = ()
) -> Layer:
    if not all(isinstance(name, str) for name in (path, *inputs, *outputs, *weights, *below)):
        raise TypeError("a layer has a name that is not text")
    return Layer(path, kind, tuple(inputs), tuple(outputs), (), tuple(weights), tuple(below))


def read(path: Path) -> Stored:
    """Read a result file. One without graphtap's header, from another tool, is read by its keys."""
    arrays, header = array_file.read(path)
    if header is None:
        return Stored(
            {name or path.stem: a for name, a in arrays.items() if not name.startswith(GRAD)},
            {name.removeprefix(GRAD): a for name, a in arrays.items() if name.startswith(GRAD)},
        )

    def section(entries: list[Any], prefix: str = "") -> dict[str, Any]:
        pairs = [[e, prefix + e] if isinstance(e, str) else e for e in entries]
        if not all(isinstance(name, str) for name, _ in pairs):
            raise TypeError("a tensor has a name that is not text")
        return {name: decode(record, arrays) for name, record in pairs}

    try:
        if header["version"] > VERSION:
            raise InputError(
                f"{path} has format version {header['version']}, and this graphtap reads up to "
                f"{VERSION}. Upgrade graphtap."
            )
        on_modes = {text: Note(text, NoteKind.MODE) for text in header.get("mode_notes", [])}
        return Stored(
            section(header["values"]),
            section(header["grads"], GRAD),
            section(header["outputs"]),
            [on_modes.get(text, text) for text in map(str, header["notes"])],
            decode(header["loss"], arrays),
            header["reduce"],
            {layer.path: layer for layer in (_layer(*fields) for fields in header["layers"])},
            {(layer, name): decode(record, arrays) for layer, name, record in header["sent_back"]},
            section(header.get("parameters", [])),
            {alias: str(name) for alias, name in header.get("aliases", {}).items()},
        )
    except (LookupError, ValueError, TypeError, AttributeError) as cause:
        raise InputError(f"{path} has a damaged graphtap header: {cause!r:.200}") from cause
