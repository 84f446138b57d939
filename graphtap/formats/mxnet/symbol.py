"""Reads a symbol's JSON, of any generation, into sorted nodes with unique names."""

from __future__ import annotations

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from graphtap.errors import ModelError, listing
from graphtap.formats import other_formats
from graphtap.formats.mxnet import catalogue
from graphtap.formats.mxnet.attributes import Attributes, NodeError
from graphtap.graph.names import Namer

# Settings of training and placement, which operators' parsers refuse.
_HIDDEN = re.compile(r"^__.*__$|(^|_)(ctx_group|lr_mult|wd_mult|force_mirroring|mirror_stage)$")
_SHOWN = re.compile(r"[^\x00\ud800-\udfff]*")
# Files that name no version are older than 0.9.
_OLDEST = 800


@dataclass(frozen=True)
class Node:
    """An operator, by its name in MXNet 1.9. Its inputs and outputs are tensor names."""

    op: str
    name: str
    texts: dict[str, str]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    # The bodies of control flow, as JSON.
    subgraphs: Any = None
    # The variable that an output layer read, before its label was taken out.
    label: str | None = None

    @property
    def attrs(self) -> Attributes:
        return Attributes(self.texts)


@dataclass(frozen=True)
class Symbol:
    """An MXNet graph. Its variables are weights and inputs alike, in the order of first use."""

    name: str
    nodes: tuple[Node, ...]
    variables: dict[str, Attributes]
    heads: tuple[str, ...]
    numpy_shapes: bool = False
    notes: tuple[str, ...] = field(default=())
    # The names that MXNet gives to more than one tensor.
    repeated: frozenset[str] = frozenset()

    def upstream(self, tensors: Iterable[str]) -> set[str]:
        """`tensors`, and all that they are computed from."""
        found = set(tensors)
        for node in reversed(self.nodes):
            if not found.isdisjoint(node.outputs):
                found.update(node.inputs)
        return found

    def downstream(self, tensors: Iterable[str]) -> set[str]:
        """`tensors`, and all that is computed from them."""
        found = set(tensors)
        for node in self.nodes:
            if not found.isdisjoint(node.inputs):
                found.update(node.outputs)
        return found

    def readers(self) -> dict[str, list[tuple[Node, int]]]:
        """The nodes that read each tensor, with the place of that input."""
        found = defaultdict(list)
        for node in self.nodes:
            for index, name in enumerate(node.inputs):
                found[name].append((node, index))
        return found

    def only(self, nodes: Iterable[Node], heads: Iterable[str]) -> Symbol:
        """The symbol with other nodes and heads, without the variables that they do not read."""
        nodes, heads = tuple(nodes), tuple(dict.fromkeys(heads))
        read = {name for node in nodes for name in node.inputs}.union(heads)
        variables = {name: attrs for name, attrs in self.variables.items() if name in read}
        return replace(self, nodes=nodes, variables=variables, heads=heads)


def parse_symbol(content: bytes | str, name: str) -> Symbol:
    try:
        document = json.loads(content)
    except (ValueError, RecursionError) as cause:
        raise ModelError(
            f"{name} is not valid JSON ({str(cause)[:100]}). Download or save it again."
        ) from cause
    if not isinstance(document, dict) or not isinstance(document.get("nodes"), list):
        if other := other_formats.of_json(document):
            raise ModelError(f"{name} is not an MXNet symbol: it is {other}")
        raise ModelError(f"{name} is JSON, but not an MXNet symbol: it has no list of nodes.")
    try:
        return _Parser(document).symbol(name)
    except NodeError as cause:
        raise ModelError(f"{name} is malformed: {cause}.") from cause


def _is_text(item: Any) -> bool:
    return isinstance(item, str) and _SHOWN.fullmatch(item) is not None


def _texts(raw: dict[str, Any]) -> dict[str, str]:
    """A node's attributes. Before MXNet 0.9, `param` held the operator's and `attr` the user's."""
    keys = ("attrs", "attr") if raw["op"] == "null" else ("attrs", "param", "attr")
    texts = next((raw[key] for key in keys if key in raw), None) or {}
    if not isinstance(texts, dict) or not all(map(_is_text, [*texts, *texts.values()])):
        raise NodeError(f"the attributes of {raw['name']!r} are not text")
    return texts


class _Parser:
    """Turns a symbol's JSON records into nodes."""

    def __init__(self, document: dict[str, Any]) -> None:
        self.document = document
        self.raw: list[dict[str, Any]] = document["nodes"]
        for index, raw in enumerate(self.raw):
            if not isinstance(raw, dict) or not all(_is_text(raw.get(k)) for k in ("op", "name")):
                raise NodeError(f"node {index} lacks an operator or a name")
        self.inputs = [self._entries(r.get("inputs", []), f"node {r['name']!r}") for r in self.raw]
        self.heads = self._entries(document.get("heads"), "its list of outputs")
        if not self.heads:
            raise NodeError("it has no outputs")
        self.slots: dict[int, int] = defaultdict(int)
        for entries in (*self.inputs, self.heads):
            for index, slot in entries:
                self.slots[index] = max(self.slots[index], slot + 1)
        self.variables: dict[str, Attributes] = {}
        self.version = self._setting("mxnet_version", _OLDEST)

    def _setting(self, name: str, default: int) -> int:
        match self.document.get("attrs"):
            case dict(attrs) if isinstance(item := attrs.get(name), list) and item:
                return item[-1] if isinstance(item[-1], int) else default
        return default

    def _entries(self, entries: Any, owner: str) -> list[tuple[int, int]]:
        found = []
        for entry in entries if isinstance(entries, list) else [None]:
            match entry:
                case [int(index), int(slot), *_] if 0 <= index < len(self.raw) and slot >= 0:
                    found.append((index, slot))
                case _:
                    raise NodeError(f"{owner} refers to a node that does not exist")
        return found

    def _order(self) -> Iterator[int]:
        """The nodes that the heads need, in MXNet's own order: depth first."""
        done: dict[int, bool] = {}
        stack = [(-1, iter(self.heads))]
        while stack:
            index, pending = stack[-1]
            following = next((i for i, _ in pending if not done.get(i)), None)
            if following is None:
                done[index] = True
                stack.pop()
                yield from [index] if stack else []
            elif following in done:
                raise NodeError(f"its graph has a cycle through {self.raw[following]['name']!r}")
            else:
                done[following] = False
                stack.append((following, iter(self.inputs[following])))

    def symbol(self, name: str) -> Symbol:
        order = list(self._order())
        operators = [i for i in order if self.raw[i]["op"] != "null"]
        free_node = Namer(self.raw[i]["name"] for i in operators)
        free_tensor = Namer(raw["name"] for raw in self.raw if raw["op"] == "null")
        outputs: dict[int, tuple[str, ...]] = {}
        nodes: dict[str, Node] = {}
        renamed, repeated = [], set[str]()

        def tensor(entry: tuple[int, int]) -> str:
            if entry[1] >= len(outputs[entry[0]]):
                raise NodeError(f"{self.raw[entry[0]]['name']!r} has no output {entry[1]}")
            return outputs[entry[0]][entry[1]]

        for index in order:
            raw = self.raw[index]
            if raw["op"] == "null":
                if not raw["name"]:
                    raise NodeError("a variable has no name")
                # MXNet binds variables of one name to one array.
                self.variables.setdefault(raw["name"], Attributes(_texts(raw)))
                outputs[index] = (raw["name"],)
                continue
            own = raw["name"]
            if own in nodes or not own:
                own = free_node(own or raw["op"])
                renamed.append(own)
            node = self._node(index, own, tuple(map(tensor, self.inputs[index])))
            outputs[index] = tuple(map(free_tensor, node.outputs))
            if own != raw["name"]:
                repeated.update(raw["name"] + y.removeprefix(own) for y in node.outputs)
            nodes[own] = replace(node, outputs=outputs[index])
        note = f"Nodes that repeat a name, or have none, were renamed: {listing(renamed, 3)}."
        return Symbol(
            name,
            tuple(nodes.values()),
            self.variables,
            tuple(dict.fromkeys(map(tensor, self.heads))),
            bool(self._setting("is_np_shape", 0)),
            (note,) if renamed else (),
            frozenset(repeated),
        )

    def _node(self, index: int, name: str, inputs: tuple[str, ...]) -> Node:
        raw = self.raw[index]
        op = catalogue.ALIASES.get(raw["op"], raw["op"])
        texts = {key: text for key, text in _texts(raw).items() if not _HIDDEN.search(key)}
        if op in ("argmax", "argmin") and self.version < 905 and texts.get("axis") == "-1":
            # Then it meant all axes.
            del texts["axis"]
        if op in catalogue.BATCH_NORMS and len(inputs) == 3:
            # Before 0.9, moving statistics were no inputs.
            inputs += (f"{raw['name']}_moving_mean", f"{raw['name']}_moving_var")
            self.variables |= {n: Attributes({}) for n in inputs[3:] if n not in self.variables}
        try:
            suffixes = catalogue.output_names(op, Attributes(texts))
            if self.slots[index] > len(suffixes):
                suffixes = catalogue.numbered(self.slots[index])
        except NodeError as cause:
            raise NodeError(f"{op} node {name!r} {cause}") from cause
        outputs = tuple(f"{name}_{suffix}" for suffix in suffixes)
        return Node(op, name, texts, inputs, outputs, raw.get("subgraphs"))
