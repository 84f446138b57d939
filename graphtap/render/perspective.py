"""The figure of a convolutional network: a row of blocks in perspective, as AlexNet's paper has."""

from __future__ import annotations

import itertools
import string
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from graphtap.analysis.structure.backbone import DrawnLayer, SideBranch, Stage
from graphtap.graph.layers.outline import ROOT
from graphtap.render import words
from graphtap.render.canvas import FAINT, WIRE, Canvas, colour, shortened, text_width

# At this width, the labels are about 6 points high across a printed page.
_ROW_WIDTH = 870
# What it costs to cut a skip at the end of a row, beside the 1 of a further row.
_CUT_SKIP = 0.4
_GAP, _LEAD, _LINE, _SIGN, _LANE, _TAG_RISE = 16, 26, 13, 8, 17, 24
# How far a block's depth reaches to the right, and upwards.
_RIGHT, _UP = 0.3, 0.34


@dataclass
class _Block:
    """A layer's sizes on the page, and the middle of its place in a row."""

    step: DrawnLayer
    thick: float
    high: float
    deep: float
    x: float = 0

    @property
    def half_width(self) -> float:
        return (self.thick + self.deep * _RIGHT) / 2

    @property
    def half_height(self) -> float:
        return (self.high + self.deep * _UP) / 2

    @property
    def labels(self) -> list[str]:
        step = self.step
        shape = words.shape(step.own_shape) if step.shape else ""
        return [] if step.family == "sign" else [shortened(step.label, 22), shape, step.detail]

    @property
    def room(self) -> float:
        """The width that the block takes in its row."""
        widest = max((text_width(label, 11) for label in self.labels), default=0)
        return max(2 * self.half_width + _GAP, widest + _GAP) + (_GAP / 2 if not widest else 0)


def draw(stages: Sequence[Stage]) -> Canvas:
    """The figure of a network's stages."""
    canvas, blocks = Canvas(), _sized([step for stage in stages for step in stage.steps])
    order = {step: index for index, step in enumerate(blocks)}
    top, end = 0.0, None
    rows = _rows(stages, blocks, order)
    letters = _letters(rows, order)
    for row in rows:
        line = _Row(canvas, row, blocks, order, top, letters)
        if end is not None:
            x, y, far = end
            turn, start = top - 12, -_LEAD
            way = [(x, y), (far, y), (far, turn), (start, turn), (start, line.y), (0, line.y)]
            canvas.wire(way, head=False)
        with canvas.measured() as corners:
            leaves = line.draw(continued=end is not None)
        end = *leaves, max(x for x, _ in corners) + 12
        top = canvas.bounds[3] + 26
    return canvas


def _sized(steps: Sequence[DrawnLayer]) -> dict[DrawnLayer, _Block]:
    """A block for each layer. Sizes grow by roots, so that the smallest stay visible."""
    maps = [step for step in steps if set(step.shape[1:]) - {1}]
    side = max((size or 1 for step in maps for size in step.shape[1:]), default=1)
    channels = max(128, *((step.shape[0] or 1) for step in maps), 1)
    features = max((step.shape[0] or 1 for step in steps if step.shape), default=1)
    blocks = {}
    for step in steps:
        count, *extent = [size or 1 for size in step.shape] or [1]
        if step.family == "sign":
            sizes = 2.0 * _SIGN, 2.0 * _SIGN, 0.0
        elif step in maps:
            high, *deep = (8 + 104 * (size / side) ** 0.6 for size in extent[-2:])
            sizes = 2 + 50 * (count / channels) ** 0.6, high, deep[0] if deep else 12
        else:
            sizes = 8, 10 + 76 * (count / features) ** 0.5, 14
        blocks[step] = _Block(step, *sizes)
    return blocks


def _rows(
    stages: Sequence[Stage], blocks: dict[DrawnLayer, _Block], order: dict[DrawnLayer, int]
) -> list[list[Stage]]:
    """Rows of about one width, broken where few skips pass."""
    passing = Counter(
        index
        for step in blocks
        for branch in step.skips
        for index in range(order[branch.end] + 2, order[step] + 1)
    )
    edges = [0.0, *itertools.accumulate(_stage_width(stage, blocks) for stage in stages)]
    # For each number of stages, the least cost of rows for them, and where those rows start.
    best: list[tuple[float, list[int]]] = [(0, [])]
    for end in range(1, len(edges)):
        starts = [at for at in range(end) if edges[end] - edges[at] <= _ROW_WIDTH] or [end - 1]
        costs = [
            best[at][0]
            + 1
            + (1 - (edges[end] - edges[at]) / _ROW_WIDTH) ** 2
            + _CUT_SKIP * passing[order[stages[at].steps[0]]]
            for at in starts
        ]
        cost, start = min(zip(costs, starts, strict=True))
        best.append((cost, [*best[start][1], start]))
    return [list(stages[a:b]) for a, b in itertools.pairwise([*best[-1][1], len(stages)])]


def _letters(
    rows: Sequence[Sequence[Stage]], order: dict[DrawnLayer, int]
) -> dict[DrawnLayer, str]:
    """A letter for each layer whose skip goes to a later row. Both ends of the skip show it."""
    left = {
        branch.end
        for row in rows
        for stage in row
        for step in stage.steps
        for branch in step.skips
        if order[branch.end] + 1 < order[row[0].steps[0]]
    }
    names = itertools.chain(string.ascii_uppercase, map(str, itertools.count(1)))
    return dict(zip(sorted(left, key=order.__getitem__), names, strict=False))


def _captions(stage: Stage) -> list[str]:
    name = "" if stage.layer == ROOT else shortened(".".join(stage.layer.split(".")[-2:]), 24)
    return [f"{name}  × {stage.count}".strip(), f"first: {stage.first}" if stage.first else ""]


def _stage_width(stage: Stage, blocks: dict[DrawnLayer, _Block]) -> float:
    own = sum(blocks[step].room for step in stage.steps)
    if stage.count == 1:
        return own
    return max(own + _GAP, *(text_width(caption, 11) + _GAP for caption in _captions(stage)))


class _Row:
    def __init__(
        self,
        canvas: Canvas,
        stages: Sequence[Stage],
        blocks: dict[DrawnLayer, _Block],
        order: dict[DrawnLayer, int],
        top: float,
        letters: dict[DrawnLayer, str],
    ) -> None:
        self._canvas, self._order, self._letters = canvas, order, letters
        self._blocks = [blocks[step] for stage in stages for step in stage.steps]
        self._spans: list[tuple[Stage, float, float]] = []
        x = 0.0
        for stage in stages:
            width = _stage_width(stage, blocks)
            self._spans.append((stage, x, x + width))
            at = x + (width - sum(blocks[step].room for step in stage.steps)) / 2
            for block in (blocks[step] for step in stage.steps):
                block.x, at = at + block.room / 2, at + block.room
            x += width
        # How high each block reaches, with the letters and skips above it.
        self._heights = [block.half_height for block in self._blocks]
        self._tags = self._lettered_ends()
        self._skips = self._lanes()
        self._below = max(block.half_height for block in self._blocks)
        self.y = top + max(self._heights) + 5

    def _lettered_ends(self) -> list[tuple[_Block, str, str | None]]:
        """The ends of skips between rows: a block, the letters, and for an arrival its layers."""
        first, found = self._order[self._blocks[0].step], list[tuple[_Block, str, str | None]]()
        for index, block in enumerate(self._blocks):
            far = [skip for skip in block.step.skips if self._order[skip.end] + 1 < first]
            if far:
                via = far[0].via if len(far) == 1 else ""
                found.append((block, ", ".join(self._letters[skip.end] for skip in far), via))
            if block.step in self._letters:
                found.append((block, self._letters[block.step], None))
            if far or block.step in self._letters:
                self._heights[index] = self._tag_rise(block) + 8 + _LINE * bool(far and via)
        return found

    def _tag_rise(self, block: _Block) -> float:
        """How high a block's letter stands. Its text reaches over the block before."""
        at = self._blocks.index(block)
        return max(block.half_height + _TAG_RISE, self._blocks[max(at - 1, 0)].half_height)

    def _lanes(self) -> list[tuple[int, int, SideBranch, float]]:
        """The first block that each skip passes, the one that it joins, and how high it rises."""
        first = self._order[self._blocks[0].step]
        skips = [
            (start, index, branch)
            for index, block in enumerate(self._blocks)
            for branch in block.step.skips
            if (start := self._order[branch.end] - first + 1) >= 0
        ]
        heights, lanes = self._heights, []
        for start, end, branch in sorted(skips, key=lambda skip: skip[1] - skip[0]):
            rise = max(heights[start : end + 1]) + 13
            heights[start : end + 1] = [rise + (_LINE - 4 if branch.via else -5)] * (
                end + 1 - start
            )
            lanes.append((start, end, branch, rise))
        return lanes

    def _tag(self, block: _Block, letters: str, via: str | None) -> None:
        canvas, (x, foot) = self._canvas, self._top_of(block)
        is_met = any(self._blocks[end] is block for _, end, *_ in self._skips)
        if is_met or sum(other is block for other, *_ in self._tags) > 1:
            x += 12 if via is None else -12
        y = self.y - self._tag_rise(block)
        canvas.wire([(x, foot), (x, y + 8)][:: 1 if via is None else -1])
        canvas.box((x, y), max(text_width(letters, 10) + 8, 16), 16, rx=8, fill=WIRE)
        canvas.text((x, y + 3.5), letters, 10, fill="white", bold=True)
        canvas.text((x + 8, y - 12), via or "", 10, fill=FAINT, anchor="end")

    def draw(self, continued: bool) -> tuple[float, float]:
        """Draw the row, and give the place where the main line leaves it."""
        canvas, y = self._canvas, self.y
        leaves = 0.0 if continued else None
        for block in self._blocks:
            if leaves is not None:
                canvas.wire([(leaves, y), (block.x - block.half_width, y)])
            with canvas.layer(block.step.layers[-1]):
                self._block(block)
            # The line leaves from the middle of the block's right face.
            leaves = block.x + block.half_width - block.deep * _RIGHT / 2
        for start, end, branch, rise in self._skips:
            x, target = self._fork(start), self._blocks[end]
            canvas.wire([(x, y), (x, y - rise), (target.x, y - rise), self._top_of(target)])
            canvas.text(((x + target.x) / 2, y - rise - 4), branch.via, 10, fill=FAINT)
        for tag in self._tags:
            self._tag(*tag)
        lines = max(len(list(filter(None, block.labels))) for block in self._blocks)
        floor = y + self._below + 6 + _LINE * lines + 5
        for stage, left, right in self._spans:
            if stage.count > 1:
                # An output's arm leaves at the end of the last place.
                short = _GAP / 2 + 5 if stage.steps[-1].outputs else 3
                self._bracket(stage, left + 3, right - short, floor)
        self._branches(max(canvas.bounds[3], floor), leaves or 0)
        last = self._blocks[-1]
        return leaves or last.x, y

    def _fork(self, index: int) -> float:
        """A place on the line just before a block."""
        block = self._blocks[index]
        return block.x - block.half_width - 11

    def _top_of(self, block: _Block) -> tuple[float, float]:
        return block.x, self.y - block.high / 2

    def _block(self, block: _Block) -> None:
        canvas, family = self._canvas, block.step.family
        if family == "sign":
            canvas.sign((block.x, self.y), block.step.label, _SIGN)
            return
        dx, dy = block.deep * _RIGHT, block.deep * _UP
        left, bottom = block.x - block.half_width, self.y + block.half_height
        right, top = left + block.thick, bottom - block.high
        faces = {
            0.15: [(left, top), (right, top), (right, bottom), (left, bottom)],
            0.65: [(left, top), (left + dx, top - dy), (right + dx, top - dy), (right, top)],
            0.42: [
                (right, top),
                (right + dx, top - dy),
                (right + dx, bottom - dy),
                (right, bottom),
            ],
        }
        for light, corners in faces.items():
            edge = colour(family, -0.4)
            canvas.polygon(corners, fill=colour(family, light), stroke=edge, stroke_width=0.8)
        label, shape, detail = block.labels
        y = self.y + self._below + 4 + _LINE
        canvas.text((block.x, y), label)
        canvas.text((block.x, y + _LINE), shape, bold=True)
        canvas.text((block.x, y + 2 * _LINE), detail, 10, fill=FAINT)

    def _bracket(self, stage: Stage, left: float, right: float, y: float) -> None:
        canvas, (title, note) = self._canvas, _captions(stage)
        canvas.wire(
            [(left, y - 5), (left, y), (right, y), (right, y - 5)], head=False, stroke=FAINT
        )
        with canvas.layer(stage.layer):
            canvas.text(((left + right) / 2, y + 14), title, 12, bold=True)
            canvas.text(((left + right) / 2, y + 27), note, 10, fill=FAINT)

    def _branches(self, floor: float, leaves: float) -> None:
        """Draw other inputs and outputs below the row. Later ones go higher, so none cross."""
        canvas, last = self._canvas, len(self._order) - 1
        taken: list[tuple[float, float]] = []
        for block in reversed(self._blocks):
            outputs = list(block.step.outputs)
            if self._order[block.step] == last and outputs:
                name = ", ".join(shortened(branch.end.label, 24) for branch in outputs[:2])
                end = block.x + block.half_width + 22
                canvas.wire([(leaves, self.y), (end, self.y)])
                canvas.text((end + 4, self.y + 4), name, anchor="start")
                outputs = outputs[2:]
            for branches, side in ((outputs, 1), (block.step.inputs, -1)):
                x = block.x + side * block.room / 2
                for branch in branches:
                    text = _branch_text(branch)
                    right = x + 22 + text_width(text, 11)
                    y = max([floor, *(low for left, low in taken if left < right + 8)]) + _LANE
                    way = [(x, self.y), (x, y), (x + 16, y)]
                    canvas.wire(way[::side])
                    canvas.text((x + 20, y + 4), text, anchor="start")
                    taken.append((x, y))


def _branch_text(branch: SideBranch) -> str:
    via = f" (through {branch.via})" if branch.via else ""
    return f"{shortened(branch.end.label, 28)}: {words.shape(branch.end.own_shape)}{via}"
