"""The figure of a convolutional network: a row of blocks in perspective, as AlexNet's paper has."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from graphtap.analysis.structure.backbone import DrawnLayer, SideBranch, Stage
from graphtap.graph.layers.outline import ROOT
from graphtap.render import words
from graphtap.render.canvas import FAINT, Canvas, colour, shortened, text_width

# At this width, the labels are about 6 points high across a printed page.
_ROW_WIDTH = 980
_GAP, _LEAD, _LINE, _SIGN, _LANE = 16, 26, 13, 8, 17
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
        return max(2 * self.half_width + _GAP, widest + _GAP * 0.7) + (
            _GAP / 2 if not widest else 0
        )


def draw(stages: Sequence[Stage]) -> Canvas:
    """The figure of a network's stages."""
    canvas, blocks = Canvas(), _sized([step for stage in stages for step in stage.steps])
    order = {step: index for index, step in enumerate(blocks)}
    top, end = 0.0, None
    for row in _rows(stages, blocks, order):
        line = _Row(canvas, row, blocks, order, top)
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
    """Rows of about one width, broken only where no skip passes."""
    passed = {
        index
        for step in blocks
        for branch in step.skips
        for index in range(order[branch.end] + 2, order[step] + 1)
    }
    widths = [_stage_width(stage, blocks) for stage in stages]
    wanted = sum(widths) / math.ceil(sum(widths) / _ROW_WIDTH or 1)
    rows: list[list[Stage]] = [[]]
    for stage, width, done in zip(stages, widths, itertools.accumulate(widths), strict=True):
        full = done - width / 2 > wanted * len(rows)
        if full and rows[-1] and order[stage.steps[0]] not in passed:
            rows.append([])
        rows[-1].append(stage)
    last, before = (
        sum(_stage_width(stage, blocks) for stage in row) for row in (rows[-1], rows[0])
    )
    if len(rows) > 1 and last < before / 5:
        rows[-2:] = [rows[-2] + rows[-1]]
    return rows if stages else []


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
    ) -> None:
        self._canvas, self._order = canvas, order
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
        self._skips = self._lanes()
        self._below = max(block.half_height for block in self._blocks)
        self.y = top + max([self._below, *(rise + _LINE for *_, rise in self._skips)])

    def _lanes(self) -> list[tuple[int, int, SideBranch, float]]:
        """The first block that each skip passes, the one that it joins, and how high it rises."""
        first = self._order[self._blocks[0].step]
        skips = [
            (self._order[branch.end] - first + 1, index, branch)
            for index, block in enumerate(self._blocks)
            for branch in block.step.skips
        ]
        heights, lanes = [block.half_height for block in self._blocks], []
        for start, end, branch in sorted(skips, key=lambda skip: skip[1] - skip[0]):
            rise = max(heights[start : end + 1]) + 13
            heights[start : end + 1] = [rise + (_LINE - 4 if branch.via else -5)] * (
                end + 1 - start
            )
            lanes.append((start, end, branch, rise))
        return lanes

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
