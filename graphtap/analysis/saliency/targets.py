"""The score that is explained: which tensor, and which of its elements for each sample."""

from __future__ import annotations

import operator
import re
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from graphtap.analysis.saliency.detection_score import DetectionScore
from graphtap.compiler.expressions import calls
from graphtap.compiler.expressions.expression import Expression
from graphtap.compiler.expressions.extension import Expressions
from graphtap.compiler.names import ModelNames, as_pattern
from graphtap.compiler.objective_finder import ObjectiveFinder
from graphtap.compiler.selectors import MissingSelector
from graphtap.errors import GraphtapError, InputError, NotFoundError, listing, nearest
from graphtap.formats.source import Source
from graphtap.graph import facts, operators, topology
from graphtap.graph.facts import Array
from graphtap.graph.scores import class_axis, final_softmax, holds_probabilities
from graphtap.inputs.class_names import class_names
from graphtap.inputs.decoders import decoder_of
from graphtap.inputs.text import token_texts
from graphtap.plan import Index, Sum, TopClass

# Text with one of these was more likely meant as an expression than as the name of a class.
_FORMULA = re.compile(r"[(+@`]|\].*\S| [-*/] ")


@dataclass
class Target:
    """The elements of a tensor whose sum is explained.

    They are given by an `index` into the tensor, or by `classes` along its `axis`. With neither,
    they are each sample's top class.
    """

    tensor: str
    axis: int | None = None
    classes: list[int] | None = None
    index: tuple[Index, ...] | None = None
    # The name of each class, where the model came with them.
    names: dict[int, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    # The expression that computes `tensor`, if the model has no such tensor.
    expression: Expression | None = None
    # For a decoder's next token: the place of each sample's last token, which alone is explained.
    positions: Array | None = None
    # For a detection: the cotangent that picks its score, and what to call it.
    fixed: Array | None = None
    label: str | None = None
    # The same detection's score as an expression.
    detection: DetectionScore | None = None
    # A detection's box, or the region whose scores are summed, in the input's pixels.
    box: Array | None = None
    # That region as shares of the input's width and height.
    region: Array | None = None

    @property
    def key(self) -> Any:
        """What a tap takes for the tensor."""
        return self.tensor if self.expression is None else self.expression

    def weights(self, scores: Array, batch: int | None) -> Array:
        """An array like `scores` that is 1 at what is explained. The call settles `classes`."""
        found = np.zeros(scores.shape, scores.dtype)
        if self.index is not None:
            index: Any = tuple(list(i) if isinstance(i, tuple) else i for i in self.index)
            try:
                np.add.at(found, index, 1)
            except IndexError as cause:
                raise InputError(
                    f"{self.tensor!r} has shape {list(scores.shape)}: {cause}."
                ) from cause
            return found
        rows, chosen = (self._by_class(array, batch) for array in (scores, found))
        count, size = rows.shape[:2]
        places: Any = ()
        if self.positions is not None and rows.ndim == 3:
            # An exporter may have kept only the last token's logits.
            places = (np.minimum(self.positions, rows.shape[2] - 1),)
            rows = np.moveaxis(rows, 2, 1)[np.arange(count), *places]
        if self.region is not None:
            places = self._cells(rows.shape[2:])
            rows = rows[:, :, *places]
        totals = rows.astype(np.float64).reshape(count, size, -1).sum(-1)
        classes = self.classes or totals.argmax(1).tolist()
        if len(classes) not in (1, count):
            raise InputError(f"there are {count} samples, and {len(classes)} targets.")
        if wrong := [c for c in classes if not 0 <= c < size]:
            raise InputError(
                f"{self.tensor!r} has the classes 0 to {size - 1}, so there is no class {wrong[0]}."
            )
        self.classes = classes * (count // len(classes))
        chosen[np.arange(count), self.classes, *places] = 1
        if (positions := rows[0, 0].size) > 1 and self.region is None:
            self.notes.append(
                f"{self.tensor!r} has scores at {positions:,} places, which are summed. A target "
                f"such as '{self.tensor}[{', '.join('0' * scores.ndim)}]' picks one."
            )
        return found

    def by_class(self, scores: Any) -> Any:
        """The expression `scores` as samples × classes, summed over any places."""
        if scores.ndim < 3:
            return scores
        scores = np.moveaxis(scores, self.axis or 1, 1).astype(np.result_type(scores.dtype, "f"))
        return scores.sum(axis=tuple(range(2, scores.ndim)))

    def _cells(self, sizes: tuple[int, ...]) -> tuple[slice, slice]:
        """The rows and columns of a map of scores that the region touches."""
        if len(sizes) != 2 or self.region is None or sizes == (1, 1):
            raise InputError(f"{self.tensor!r} is no map of scores, so it has no regions.")
        scaled = self.region.reshape(2, 2)[:, ::-1] * sizes
        starts, stops = (
            np.floor(scaled[0] + 1e-9).astype(int),
            np.ceil(scaled[1] - 1e-9).astype(int),
        )
        return slice(starts[0], stops[0]), slice(starts[1], stops[1])

    def _by_class(self, array: Array, batch: int | None) -> Array:
        """A view with samples and classes first. One score is one class."""
        axis = None if self.axis is None or not array.ndim else self.axis % array.ndim
        axis = None if axis == batch else axis
        view = np.moveaxis(
            array, own := [a for a in (batch, axis) if a is not None], range(len(own))
        )
        view = view[None] if batch is None else view
        return view[:, None] if axis is None else view


def of_classes(scores: Any, classes: Any = None) -> Any:
    """The expression for each sample's score of its class. By default, that is its top class."""
    chosen = scores.argmax(axis=1) if classes is None else classes
    return np.take_along_axis(scores, chosen[:, None], 1)


def resolve(source: Source, given: Any, tokenizer: Any = None) -> tuple[Source, Target]:
    """The target that the user gave, and the source with the target's tensor in it."""
    if isinstance(given, Target):
        return source, given
    names, found = ModelNames(source), as_pattern(given)
    if (target := _next_token(names, found, tokenizer)) is not None:
        return source, target
    if not isinstance(found, Expression):
        try:
            return source, _of_model(source, found)
        except MissingSelector:
            raise
        except (NotFoundError, InputError) as as_name:
            if not isinstance(found, str):
                raise
            try:
                found = Expression(names.parse(found))
            except GraphtapError as as_formula:
                raise (as_formula if _FORMULA.search(given) else as_name) from None
    if found.tree.function == calls.TENSOR:
        return source, _of_model(source, found.tree.name)
    expressions = Expressions(source)
    tensor = ObjectiveFinder(names, expressions).scored_tensor(found)
    extended = expressions.extended_source()
    if extended.placeholders:
        raise InputError("a target cannot read a placeholder. Put its array into the expression.")
    return extended, Target(tensor, index=(...,), expression=found)


def _next_token(names: ModelNames, given: Any, tokenizer: Any) -> Target | None:
    """The target for a decoder's next token: the likeliest, or one by its number or its text."""
    decoder = decoder_of(names.source)
    if decoder is None or decoder.logits is None or isinstance(given, Expression):
        return None
    # The positions are set once the inputs are known.
    target = Target(decoder.logits, -1, positions=np.zeros(0, int))
    if given is None or (isinstance(given, str) and given == decoder.logits):
        return target
    target.classes = []
    for item in [given] if isinstance(given, str) else np.ravel(np.array(given, object)).tolist():
        if hasattr(item, "__index__"):
            target.classes.append(operator.index(item))
        elif not isinstance(item, str) or item in names or tokenizer is None:
            return None
        elif (token := _one_token(tokenizer, item)) is not None:
            target.classes.append(token)
        elif re.search(r"[\[(`*]", item):
            return None
        else:
            parts = token_texts(tokenizer, tokenizer.encode(item, add_special_tokens=False).ids)
            raise InputError(
                f"a target is one token, and {item!r:.60} is {listing(map(repr, parts)) or 'none'}."
            )
    return target


def _one_token(tokenizer: Any, text: str) -> int | None:
    """The token that is this text, or else the one that is this word after a space."""
    for spelling in (text, f" {text}"):
        encoding = tokenizer.encode(spelling, add_special_tokens=False)
        ids = [n for n, real in zip(encoding.ids, encoding.attention_mask, strict=True) if real]
        # An unknown word is one token too, which does not read like it.
        if len(ids) == 1 and token_texts(tokenizer, ids)[0].strip() == text.strip():
            return int(ids[0])
    return None


def class_numbers(source: Source) -> dict[str, int]:
    """The number of each class, by its case-folded name."""
    named = reversed(list(enumerate(class_names(source))))
    numbers = {name.casefold(): number for number, name in named}
    # ImageNet's classes have several names each, as in "tabby, tabby cat".
    parts = {p.strip(): number for name, number in numbers.items() for p in name.split(",")}
    return parts | numbers


def _of_model(source: Source, given: Any) -> Target:
    """The target for None, class numbers or names, a tensor's name, or an indexed name."""
    request, names = ObjectiveFinder(ModelNames(source)), dict(enumerate(class_names(source)))
    numbers = class_numbers(source)
    if isinstance(given, str) and given.casefold() not in numbers:
        try:
            objective = request.objective(given)
        except MissingSelector:
            raise
        except NotFoundError:
            known = [*numbers, *map(topology.name_of, source.model.graph.outputs)]
            raise NotFoundError(
                f"{given!r} is not a class or a tensor of {source.name}. {nearest(given, known)}"
            ) from None
        assert isinstance(objective, Sum)
        if objective.index:
            return Target(objective.tensor, index=objective.index)
        return Target(objective.tensor, _axis(source, source.values[objective.tensor]), names=names)
    target = _default_target(source, request)
    target.names = names
    if given is not None:
        items = [given] if isinstance(given, str) else np.ravel(np.array(given, object)).tolist()
        try:
            target.classes = [
                numbers[item.casefold()] if isinstance(item, str) else operator.index(item)
                for item in items
            ]
        except (KeyError, TypeError):
            raise InputError(
                f"a target is a class's number or name, or an expression, not {given!r:.60}."
            ) from None
    return target


def _axis(source: Source, value: ir.Value) -> int | None:
    rank = facts.rank_of(value)
    if rank is None:
        return -1
    return class_axis(source.standard.graph, value, None, source.axes) if rank else None


def _default_target(source: Source, request: ObjectiveFinder) -> Target:
    """The output that looks most like class scores, or the logits if it is a softmax."""
    first = request.objective(TopClass())
    assert isinstance(first, TopClass)
    outputs = [source.values[topology.name_of(value)] for value in source.model.graph.outputs]
    likely = (
        value
        for value in outputs
        if facts.is_float(value) and facts.is_tensor(value)
        if "logit" in topology.name_of(value).lower() or holds_probabilities(value)
    )
    value = next(likely, source.values[first.tensor or ""])
    name, axis = topology.name_of(value), _axis(source, value)
    last = final_softmax(value)
    if last is None or any(node.op_type == "Transpose" for node in last.between):
        return Target(name, axis)
    logits = topology.inputs_of(last.node)[0]
    while logits.name not in source.outline.tensors and (node := logits.producer()) is not None:
        if node.op_type not in operators.RESHAPES | operators.IDENTITIES:
            return Target(name, axis)
        logits = topology.inputs_of(node)[0]
    same = facts.shape_of(logits) == facts.shape_of(value)
    if not (same or (facts.rank_of(value) == 2 and _is_one_row(logits, value))):
        return Target(name, axis)
    if not facts.is_float(logits) or logits.producer() is None:
        return Target(name, axis)
    # A confident softmax has almost no gradient, and Grad-CAM is defined on what goes into it.
    note = f"The scores are those before the softmax. The target {name!r} explains those after."
    return Target(topology.name_of(logits), axis if same else 1, notes=[note])


def before_sigmoid(source: Source, target: Target) -> Target:
    """The target at the logits, since a sigmoid has no gradient where the model is sure."""
    node = source.values[target.tensor].producer()
    logits = topology.inputs_of(node)[0] if node is not None and node.op_type == "Sigmoid" else None
    if logits is None or logits.name not in source.outline.tensors:
        return target
    note = "The scores are those before the sigmoid."
    return replace(target, tensor=topology.name_of(logits), notes=[*target.notes, note])


def _is_one_row(logits: ir.Value, probabilities: ir.Value) -> bool:
    """Whether N×C×1×1 is flattened to N×C."""
    shape = facts.shape_of(logits) or ()
    return shape[:2] == facts.shape_of(probabilities) and set(shape[2:]) <= {1}
