"""Finds blocks in a crowded layer from its wiring, and names them by what they do.

Many exporters keep no layer names, and give hundreds of nodes side by side. These are grouped in
up to five rounds, until few enough are left:

1. A *unit* is a convolution, a product or a sum, with the norms and activations that follow it.
2. A *block* is what lies between a fork and its join, as a residual block does.
3. An attention block and the feed-forward block after it are a transformer block.
4. A *stage* is a run of neighbours at one resolution, or of transformer blocks.
5. What is still too long is cut where the fewest arrows pass.

No path leaves a group and enters it again, so the groups make no cycles.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass

from graphtap.analysis.structure.boxes import Box
from graphtap.analysis.structure.operations import dominant_family
from graphtap.analysis.structure.tree import UNNAMED
from graphtap.graph import operators, patterns

_MAJOR = ("attention", "recurrent", "conv", "upsample", "dense", "embedding", "pool")
_SPATIAL = ("conv", "upsample", "pool")
_LARGEST_BLOCK, _LONGEST_CHAIN, _MOST_IN_GATE = 24, 4, 6
# With more readers than this, a tensor is shared by many blocks, as a mask is.
_MOST_READERS = 5
_ATTENTION, _FEED_FORWARD, _TRANSFORMER = "Attention block", "Feed-forward", "Transformer block"
_RESIDUAL, _EXCITATION = "Residual block", "Squeeze-excite"
_FORMULAS = {
    patterns.LAYER_NORM: "LayerNorm",
    patterns.RMS_NORM: "RMSNorm",
    patterns.GELU: "GELU",
    patterns.TANH_GELU: "GELU",
}
_NOUNS = {"dense": "Linear", "embedding": "Embedding", "attention": "Attention"}
_SELF_GATED = {"Sigmoid": "SiLU", "HardSigmoid": "HardSwish", "Clip": "HardSwish"}


@dataclass(eq=False, repr=False)
class Group(Box):
    """A box of neighbours. In a list of contents, it goes by its `noun`."""

    noun: str = ""
    is_unit: bool = False
    # What a block is made of, in words.
    contents: str = ""


def group(root: Box, most: int) -> None:
    """Group the insides of every layer that holds more than `most` boxes, in place."""
    for box in list(root.walk()):
        parts = [part for part in box.inside if not part.is_end]
        inputs, outputs = ([p for p in box.inside if p.family == f] for f in ("input", "output"))
        if len(parts) > most:
            box.inside = [*inputs, *_grouped(parts, most), *outputs]
        elif any(part.kind == "layer" for part in parts):
            box.inside = [*inputs, *_with_chains_joined(parts), *outputs]
    counts: Counter[str] = Counter()
    for box in root.walk():
        if isinstance(box, Group):
            counts[box.noun] += 1
            box.path = f"{box.noun} {counts[box.noun]}"


def purpose(box: Box) -> str:
    """What a layer does, as its wiring tells, such as `Residual block ×3`."""
    known = [leaf for leaf in box.leaves() if leaf.node is not None]
    # Layers may call each other in turns, so their leaves are not always in forward order.
    leaves = sorted(known, key=lambda leaf: leaf.place)
    parts = _transformer_blocks(_blocks(_units(leaves)))
    return parts[0].title if len(parts) == 1 else contents_of(parts, 2)


def _grouped(parts: list[Box], most: int) -> list[Box]:
    parts = _transformer_blocks(_blocks(_units(parts)))
    parts = _stages(parts) if len(parts) > most else parts
    # One group of everything says nothing.
    while len(parts) == 1 and isinstance(parts[0], Group):
        parts = parts[0].inside
    for box in [box for part in parts for box in part.walk() if isinstance(box, Group)]:
        box.inside = _cut(box.inside, most)
    return _cut(parts, most)


def _with_chains_joined(parts: list[Box]) -> list[Box]:
    """The parts, with each long chain of small operators between layers, as a mask's, as one."""
    found = []
    for unit in _units(parts):
        inside = unit.inside if isinstance(unit, Group) else [unit]
        is_chain = all(part.kind == "node" and not part.sources[1:] for part in inside)
        found += (
            [unit]
            if is_chain and unit.family not in _MAJOR and len(inside) > _LONGEST_CHAIN
            else inside
        )
    return sorted(found, key=lambda part: part.place)


def _sources(parts: Sequence[Box]) -> dict[Box, list[Box]]:
    """For each part, the earlier parts that it reads."""
    home: dict[Box, Box] = {}
    found = {}
    for part in parts:
        leaves = part.leaves()
        read = (home[source] for leaf in leaves for source in leaf.sources if source in home)
        found[part] = list(dict.fromkeys(read))
        home.update(dict.fromkeys(leaves, part))
    return found


def _readers(sources: dict[Box, list[Box]]) -> dict[Box, set[Box]]:
    found: dict[Box, set[Box]] = defaultdict(set)
    for part, read in sources.items():
        for source in read:
            found[source].add(part)
    return found


def _made(parts: Sequence[Box], title: str, noun: str) -> Group:
    family = dominant_family(part.family for part in parts)
    made = Group("group", "", title, family, inside=list(parts), noun=noun)
    made.tensors, made.shape, made.place = parts[-1].tensors, parts[-1].shape, parts[0].place
    return made


def _entries(parts: Sequence[Box]) -> list[Box]:
    """What the first part reads, unless that is an input. The first block's fork may be there."""
    return [s for part in parts[:1] for s in part.leaves()[0].sources[:1] if not s.is_end]


def _units(parts: list[Box]) -> list[Box]:
    sources = _sources(parts)
    readers = _readers(sources)
    entries, first = set(_entries(parts)), dict[Box, Box]()
    members: dict[Box, list[Box]] = defaultdict(list)
    for part in parts:
        before = {first[source] for source in sources[part]}
        follows = len(before) == 1 and not part.inside and part.family not in _MAJOR
        follows = follows and not any(box.inside for box in before)
        follows = follows and entries.isdisjoint(part.sources)
        first[part] = before.pop() if follows else part
        members[first[part]].append(part)
    forks = {}
    for head, unit in members.items():
        inside = set(unit)
        fork = next((at + 1 for at, part in enumerate(unit) if readers[part] - inside), len(unit))
        # A norm after a residual stream's fork belongs to the next block.
        forks[head] = fork if _follower_names(unit[fork:]) else len(unit)
    # Where norms start blocks, the one after the last sum is no part of the last block either.
    sums = [head for head in members if head.title == "Add" and sources[head][1:]]
    if any(forks[head] == 1 < len(members[head]) for head in sums):
        forks |= {s: 1 for s in sums if "Norm" in "".join(_follower_names(members[s][1:]))}
    runs = [run for h, u in members.items() for run in (u[: forks[h]], u[forks[h] :]) if run]
    place = {part: at for at, part in enumerate(parts)}
    return [_unit(run) if run[1:] else run[0] for run in sorted(runs, key=lambda r: place[r[0]])]


def _unit(parts: Sequence[Box]) -> Group:
    head = parts[0]
    if head.family in _MAJOR or len(head.sources) > 1:
        names = [_noun(head), *_follower_names(parts[1:])]
    else:
        names = _follower_names(parts)
    title = " + ".join(names[:3]) + " …" * (len(names) > 3) if names else contents_of(parts)
    made = _made(parts, title, names[0] if names else "Operations")
    made.family = "norm" if made.family not in _MAJOR and "Norm" in title else made.family
    made.is_unit, made.settings = True, head.settings
    return made


def _follower_names(parts: Sequence[Box]) -> list[str]:
    """The norms and activations among some small operators, also where they are written out."""
    ops = [part.title for part in parts if part.family != "movement"]
    named = [_noun(part) for part in parts if part.family in ("norm", "activation")]
    for pattern, name in _FORMULAS.items():
        if patterns.resembles(pattern, ops):
            return [name]
    gated = {
        source.title
        for part in parts
        if part.title == "Mul" and len(part.sources) == 2
        for source in part.sources
    }
    return list(dict.fromkeys(_SELF_GATED.get(n, n) if n in gated else n for n in named))


def _noun(box: Box) -> str:
    if isinstance(box, Group):
        return box.noun
    if box.family == "conv" and box.settings.get("groups", 0) == box.settings.get("in"):
        return "Depthwise conv"
    if box.family in _NOUNS and not box.inside:
        return _NOUNS[box.family]
    if box.title == UNNAMED:
        # A layer whose class is unknown is better told by its name.
        names = [part for part in box.path.split(".") if not part.isdigit()]
        return names[-1] if names else "Layer"
    return box.title.replace("Normalization", "Norm")


def contents_of(parts: Iterable[Box], most: int = 3) -> str:
    """The kinds of layer that do most of the work among `parts`, with their counts."""
    parts = list(parts)
    telling = [part for part in parts if part.family in _MAJOR]
    telling = telling if telling[1:] else [part for part in parts if part.family != "movement"]
    counts = Counter(map(_noun, telling or parts))
    shown = dict(counts.most_common(most))
    names = [name + f" ×{n}" * (n > 1) for name, n in counts.items() if name in shown]
    return ", ".join(names + ["…"] * (len(counts) > len(shown)))


def _blocks(units: list[Box]) -> list[Box]:
    entries = _entries(units)
    units = [*entries, *units]
    sources = _sources(units)
    readers = _readers(sources)
    place = {unit: at for at, unit in enumerate(units)}
    # What comes from the inputs through no weights, as a mask does, is on no block's main path.
    main = set(entries)
    for unit in units:
        if unit.family in _MAJOR or not main.isdisjoint(sources[unit]):
            main.add(unit)
    main = {unit for unit in main if len(readers[unit]) <= _MOST_READERS}
    # A block stands in the place of its last unit, and has its other units' sources.
    shown = dict(zip(units, units, strict=True))
    for join in units:
        inside, front = {join}, main.intersection(sources[join])
        while len(front) > 1 and len(inside) < _LARGEST_BLOCK:
            inside.add(last := max(front, key=place.__getitem__))
            front = (front | main.intersection(sources[last])) - inside
        is_fork = len(front) == 1 and len(readers[front.pop()] & inside) > 1
        if not is_fork or any(readers[unit] - inside for unit in inside - {join}):
            continue
        members = sorted(inside, key=place.__getitem__)
        if (block := _block([shown[unit] for unit in members])) is None:
            continue
        sources[join] = list({source for unit in members for source in sources[unit]} - inside)
        for source in sources[join]:
            readers[source] = readers[source] - inside | {join}
        for unit in members[:-1]:
            del shown[unit]
        shown[join] = block
    return list(shown.values())[len(entries) :]


def _block(parts: Sequence[Box]) -> Group | None:
    """The block that ends in the join `parts[-1]`, if it is one that has a name."""
    families = {part.family for part in parts if part.family in _MAJOR}
    nouns = set(map(_noun, parts))
    if "upsample" in families or nouns & {_ATTENTION, _FEED_FORWARD, _RESIDUAL}:
        return None
    node = parts[-1].leaves()[0].node
    join = operators.float_equivalent(node.op_type) if node else ""
    if join in ("Add", "Sum") or join.startswith("Skip"):
        name = _FEED_FORWARD if families == {"dense"} else _RESIDUAL
        name = _ATTENTION if "attention" in families else name
        name = _EXCITATION if [*map(_noun, parts[:-1])] == [_EXCITATION] else name
    elif join == "Mul":
        # A product that ends a long path, as a mask's does, is no gate.
        if sum(x.family in _MAJOR for part in parts for x in part.leaves()) > _MOST_IN_GATE:
            return None
        name = _EXCITATION if parts[0].family == "pool" else "Gated layer"
    elif join == "Concat":
        name = "Parallel branches"
    else:
        return None
    if not families:
        return None
    made = _made(_with_attention_joined(parts) if name == _ATTENTION else parts, name, name)
    made.contents = "" if name in (_EXCITATION, _ATTENTION) else contents_of(parts)
    return made


def _with_attention_joined(parts: Sequence[Box]) -> list[Box]:
    """The parts of an attention block, with the projections and all between them as one."""
    start, *_, end = 2 * [at for at, part in enumerate(parts) if part.family in _MAJOR]
    if start == end:
        return list(parts)
    joined = _made(parts[start : end + 1], "Attention", "Attention")
    joined.settings = next(leaf.settings for leaf in joined.leaves() if leaf.family == "attention")
    return [*parts[:start], joined, *parts[end + 1 :]]


def _transformer_blocks(parts: list[Box]) -> list[Box]:
    found: list[Box] = []
    for part in parts:
        start = len(found)
        while _noun(part) == _FEED_FORWARD and start and _noun(found[start - 1]) == _ATTENTION:
            start -= 1
        run = [*found[start:], part]
        found[start:] = [_made(run, _TRANSFORMER, _TRANSFORMER)] if run[1:] else run
    return found


def _stages(parts: list[Box]) -> list[Box]:
    keys: list[Hashable] = []
    for part in parts:
        maps = [leaf.shape for leaf in part.leaves() if leaf.family in _SPATIAL and leaf.shape]
        sizes = [shape[2:] for shape in maps if set(shape[2:]) - {1}]
        if part.family in _SPATIAL and sizes:
            keys.append(sizes[-1])
        elif part.family in _MAJOR and not (maps and keys):
            keys.append(_noun(part))
        else:
            keys.append(keys[-1] if keys else None)
    return _runs(parts, keys.__getitem__, "Stage")


def _runs(parts: list[Box], key: Callable[[int], Hashable], noun: str) -> list[Box]:
    runs = ([parts[at] for at in run] for _, run in itertools.groupby(range(len(parts)), key))
    return [_made(run, contents_of(_opened(run)), noun) if run[1:] else run[0] for run in runs]


def _opened(parts: Sequence[Box]) -> list[Box]:
    """The parts, with the insides of those that are only runs of others."""
    runs = (p.inside if _noun(p) in ("Stage", "Part", "Operations") else None for p in parts)
    pairs = zip(parts, runs, strict=True)
    return [box for part, run in pairs for box in (_opened(run) if run else [part])]


def _cut(parts: list[Box], most: int) -> list[Box]:
    while len(parts) > most:
        place = {part: at for at, part in enumerate(parts)}
        changes = [0] * (len(parts) + 1)
        for source, readers in _readers(_sources(parts)).items():
            changes[place[source] + 1] += 1
            changes[max(map(place.__getitem__, readers)) + 1] -= 1
        # How many parts' results pass just before each part.
        passing = list(itertools.accumulate(changes))
        size = max(min(math.ceil(math.sqrt(len(parts))), 2 * most // 3), 2)
        numbers: list[int] = []
        while (start := len(numbers)) < len(parts):
            ends = range(start + size, min(start + size + size // 2, len(parts)) + 1)
            numbers += [start] * (min(ends, key=passing.__getitem__, default=len(parts)) - start)
        parts = _runs(parts, numbers.__getitem__, "Part")
    return parts
