"""The options of `graphtap extract` that compute new tensors, patch tensors and reduce them."""

from __future__ import annotations

import contextlib
import os
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import click

from graphtap.cli import options
from graphtap.errors import GraphtapError, InputError, NotFoundError, listing
from graphtap.plan import REDUCTIONS, ZeroChannels

if TYPE_CHECKING:
    from graphtap.compiler.expressions.expression import Expression
    from graphtap.model import Model

_UNREDUCED = "none"


class Definitions:
    """Reads expressions over a model's tensors, and over the results that `--compute` has named."""

    def __init__(self, model: Model, arguments: Sequence[str]) -> None:
        from graphtap.compiler.names import ModelNames

        self._names = ModelNames(model.source)
        self.results: dict[str, Expression] = {}
        self._reads_result = False
        for argument in arguments:
            name, _, text = (part.strip() for part in argument.partition("="))
            # The `=` of a comparison or of a keyword argument names nothing.
            if not name or not text or text[0] == "=" or name[-1] in "<>!" or "(" in name:
                raise InputError(
                    f"name the result, as in `--compute 'NAME={argument.strip('= '):.200}'`."
                    if name and not argument.rstrip().endswith("=")
                    else f"`--compute` takes NAME=EXPRESSION, not {argument!r:.200}."
                )
            if name in self.results:
                raise InputError(f"`--compute` names {name!r} twice. Choose another name.")
            try:
                self.results[name] = self.parse(text)
            except GraphtapError as error:
                raise type(error)(f"--compute {name}: {error}") from None

    def __contains__(self, name: object) -> bool:
        return name in self.results or name in self._names

    def _find(self, name: str) -> Expression:
        if name not in self.results:
            return self._names.expression(name)
        self._reads_result = True
        return self.results[name]

    def parse(self, text: str) -> Expression:
        """An exact name or an expression. A `*` is a product here, and never a wildcard."""
        from graphtap.compiler.expressions.text import parse

        return self._find(text) if text in self else parse(text, self, self._find)

    def objective(self, text: str | None) -> Expression | str | None:
        """The argument of `--grad`: an expression if it reads a result, and else the same text."""
        if text is None or not self.results:
            return text
        self._reads_result = False
        try:
            found = self.parse(text)
        except GraphtapError:
            if self._reads_result:
                raise
            return text
        return found if self._reads_result else text

    def _is_formula(self, pattern: str) -> bool:
        """Whether a pattern matches nothing, and is a valid expression."""
        if pattern in self:
            return False
        try:
            self._names.index.find(pattern)
        except NotFoundError:
            with contextlib.suppress(GraphtapError):
                self.parse(pattern)
                return True
        return False

    def selection(self, patterns: Sequence[str]) -> Any:
        """The argument `select` of a tap. Without patterns, it is the results, or else all."""
        if (pattern := next(filter(self._is_formula, patterns), None)) is not None:
            raise InputError(
                "`--select` takes names and patterns. For an expression, name its result: "
                f"`--compute {shlex.quote(f'NAME={pattern}')}`."
            )
        if not self.results:
            return patterns or None
        return [*(pattern for pattern in patterns if pattern not in self.results), self.results]


@dataclass
class ExpressionOptions:
    """The options `--compute`, `--patch` and `--reduce`."""

    compute: Sequence[str]
    patches: Sequence[str]
    reduce: str | dict[str, str | None] | None

    def placeholders(
        self, feeding: options.InputOptions, grad: str | None
    ) -> tuple[options.InputOptions, dict[str, Any]]:
        """The options for the model's own inputs, and the arrays that `-i` gives placeholders."""
        from graphtap.compiler.expressions.text import placeholder_names
        from graphtap.inputs.input_files import read_one, split_argument

        texts = (*self.compute, *self.patches, grad or "")
        names = [name for text in texts for name in placeholder_names(text)]
        own, arrays = [], {}
        for argument in feeding.inputs:
            name, text = split_argument(argument, names)
            if name is None or name not in names:
                own.append(argument)
            elif name in arrays:
                raise InputError(f"the placeholder {name!r} was given twice.")
            else:
                arrays[name] = read_one(text, name)
        return replace(feeding, inputs=own), arrays

    def read_patches(self, model: Model, definitions: Definitions) -> dict[str, Any]:
        from graphtap.inputs.input_files import split_argument

        patches = {}
        for argument in self.patches:
            name, text = split_argument(argument, list(model.tensors))
            if name is None:
                raise InputError(f"say which tensor to patch, as in `--patch NAME={text}`.")
            name = name if name in definitions else name.strip()
            patches[name] = _patch(name, text, definitions)
        return patches


def _patch(name: str, text: str, definitions: Definitions) -> Any:
    """Channels to zero, numbers or a file's array. Any other text is an expression."""
    from graphtap.formats.array_file import READ_SUFFIXES
    from graphtap.inputs.input_files import literal, read_one

    if text.startswith("zero:"):
        return ZeroChannels(read_one(text[5:]))
    exists = os.path.exists(text) and not os.path.isdir(text)
    if exists or text.lower().endswith(tuple(READ_SUFFIXES)) or literal(text) is not None:
        return read_one(text, name)
    try:
        return definitions.parse(text.strip())
    except GraphtapError as error:
        raise InputError(
            f"the patch of {name!r} is no file or number, so it was read as an expression: {error}"
        ) from None


class _Reduction(click.Choice[str]):
    """A reduction's name, with or without `PATTERN=` before it."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> str:
        if (how := value.rpartition("=")[2]) not in self.choices:
            known = listing(self.choices, 9)
            self.fail(f"{how!r} is not one of {known}. For a formula, use `--compute`.", param, ctx)
        return str(value)


def _reductions(
    ctx: click.Context, option: click.Parameter, texts: Sequence[str]
) -> str | dict[str, str | None] | None:
    """One reduction for all tensors, or one for each pattern."""
    parts = (text.rpartition("=") for text in texts)
    found = {pattern or "*": None if how == _UNREDUCED else how for pattern, _, how in parts}
    return found.get("*") if found.keys() <= {"*"} else found


computing = options.group(
    "computing",
    ExpressionOptions,
    click.option(
        "--compute",
        multiple=True,
        metavar="NAME=EXPR",
        help="A new tensor, as in 'margin=logits[:, 3] - logits[:, 5]'. Without -s, only these.",
    ),
    click.option(
        "--patch",
        "patches",
        multiple=True,
        metavar="NAME=FILE|EXPR",
        help="Replace a tensor. NAME=zero:3,7 zeroes channels.",
    ),
    click.option(
        "--reduce",
        multiple=True,
        type=_Reduction([*REDUCTIONS, _UNREDUCED]),
        callback=_reductions,
        metavar="[PATTERN=]HOW",
        help=f"Pool tensors to samples × channels: {', '.join(REDUCTIONS)} or {_UNREDUCED}.",
    ),
)
