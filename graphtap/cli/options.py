"""Groups of options that several commands share. A command is given each group as one object."""

from __future__ import annotations

import dataclasses
import functools
import math
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

from graphtap.errors import InputError, listing
from graphtap.plan import CrossEntropy, MeanSquaredError, TopClass
from graphtap.support.notes import NoteKind, of_kind

if TYPE_CHECKING:
    from graphtap.inputs.examples import Example
    from graphtap.inputs.image_recipe import Recipe
    from graphtap.inputs.input_files import Given
    from graphtap.model import Model

T = TypeVar("T")
Command = Callable[..., Any]
# The keys of `engines.ENGINES`, the default first. Importing that would slow `--help` down.
ENGINES = ("onnxruntime", "mxnet")


def output(
    help: str, *, required: bool = False, metavar: str = "FILE"
) -> Callable[[Command], Command]:
    """The option `-o`, which is passed as `out`."""
    path = click.Path(path_type=Path)
    return click.option(
        "--output", "-o", "out", type=path, required=required, metavar=metavar, help=help
    )


node_data = click.option(
    "--node-data",
    type=click.Path(path_type=Path),
    metavar="FOLDER",
    help="Also write each node's figures as node data for Model Explorer.",
)


def group(
    name: str, kind: type, *options: Callable[[Command], Command]
) -> Callable[[Command], Command]:
    """A decorator that adds `options`, and passes them as the dataclass `kind`, called `name`."""

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def gather(*args: Any, **given: Any) -> Any:
            names = (field.name for field in dataclasses.fields(kind))
            fields = {name: given.pop(name) for name in names if name in given}
            return command(*args, **given, **{name: kind(**fields)})

        decorated: Command = gather
        for option in reversed(options):
            decorated = option(decorated)
        return decorated

    return decorate


def _sizes(ctx: click.Context, option: click.Parameter, texts: Sequence[str]) -> dict[str, Any]:
    several = option.name == "shapes"
    found = {}
    for text in texts:
        name, _, sizes = text.rpartition("=")
        if not name or not re.fullmatch(
            r"[0-9]{1,18}([x×,][0-9]{1,18})*" if several else "[0-9]{1,18}", sizes
        ):
            raise click.BadParameter(
                f"{text!r} is not like {'data=1x3x224x224' if several else 'batch=4'}."
            )
        found[name] = tuple(map(int, re.split("[x×,]", sizes))) if several else int(sizes)
    return found


def key_values(ctx: click.Context, option: click.Parameter, texts: Sequence[str]) -> dict[str, str]:
    """The callback of an option that is given as KEY=VALUE, any number of times."""
    parts = [text.partition("=") for text in texts]
    for text, (key, sign, _) in zip(texts, parts, strict=True):
        if not key or not sign:
            raise click.BadParameter(f"{text!r} is not like KEY=VALUE.")
    return {key: value for key, _, value in parts}


def _numbers(ctx: click.Context, option: click.Parameter, text: str | None) -> list[float] | None:
    try:
        numbers = None if text is None else [float(part) for part in text.replace(",", " ").split()]
    except ValueError:
        numbers = []
    if numbers is not None and not (numbers and all(map(math.isfinite, numbers))):
        raise click.BadParameter(f"{text!r} is not like 0.5 or 0.485,0.456,0.406.")
    return numbers


@dataclass
class LoadOptions:
    """The options of `gt.load`."""

    device: str
    provider: str | None
    provider_options: dict[str, str]
    check_device: bool
    custom_ops: Sequence[str]
    tf32: bool
    engine: str
    weights: str | None
    epoch: int | None
    shapes: dict[str, tuple[int, ...]]
    random_weights: bool

    def load(self, path: str, feeding: InputOptions | None = None) -> Model:
        from graphtap.inputs.input_files import peek
        from graphtap.model import load

        # An ONNX file declares the shapes of its inputs; other formats learn them from an example.
        example = peek(feeding.inputs) if feeding and not path.endswith(".onnx") else None
        return load(path, example, **vars(self))


loading = group(
    "loading",
    LoadOptions,
    click.option("--device", default="cpu", metavar="cpu|cuda[:N]|webgpu", help="Where to run."),
    click.option("--provider", metavar="NAME", help="An execution provider of ONNX Runtime."),
    click.option(
        "--provider-option",
        "provider_options",
        multiple=True,
        callback=key_values,
        metavar="KEY=VALUE",
        help="An option of that provider.",
    ),
    click.option(
        "--no-device-check",
        "check_device",
        flag_value=False,
        default=True,
        help="Do not compare the first batch with the CPU's.",
    ),
    click.option("--custom-ops", multiple=True, metavar="LIB", help="A library of operators."),
    click.option("--tf32", is_flag=True, help="Let a GPU round the factors of float32 products."),
    click.option(
        "--engine",
        type=click.Choice(ENGINES),
        default=ENGINES[0],
        help="What runs an MXNet model.",
    ),
    click.option("--weights", metavar="FILE", help="An MXNet model's .params file."),
    click.option(
        "--epoch", type=click.IntRange(0), metavar="N", help="The epoch of an MXNet checkpoint."
    ),
    click.option(
        "--shape",
        "shapes",
        multiple=True,
        callback=_sizes,
        metavar="NAME=1x3x224x224",
        help="The shape of an input.",
    ),
    click.option("--random-weights", is_flag=True, help="Run an MXNet symbol that has no weights."),
)


@dataclass
class InputOptions:
    """The options that say where the inputs of one run come from."""

    inputs: Sequence[str] = dataclasses.field(default=(), kw_only=True)
    dims: dict[str, int]
    preprocess: str | None
    mean: list[float] | None
    std: list[float] | None
    bgr: bool
    tokenizer: str | None = None
    texts: Sequence[str] = ()
    chat: bool = False

    @property
    def is_given(self) -> bool:
        return bool(self.inputs or self.texts)

    def prompts(self) -> list[Any]:
        """The texts of `--text`, and the paths of the text files among `--input`."""
        return [*self.texts, *map(Path, filter(_is_text_file, self.inputs))]

    def arrays(self, model: Model, needed: Sequence[str]) -> Given:
        """The inputs that `--input` gives, apart from texts."""
        from graphtap.inputs import input_files, sizes

        arguments = [argument for argument in self.inputs if not _is_text_file(argument)]
        chosen, recipe = (
            sizes.chosen_sizes(model.source, self.dims),
            functools.partial(self.recipe, model),
        )
        given = input_files.read_inputs(model.source, arguments, needed, recipe, chosen)
        if not given.has_images and (self.preprocess or self.mean or self.std or self.bgr):
            given.notes.append("Preprocessing is for images, so the arrays were left as they are.")
        return given

    def example(
        self, model: Model, needed: Sequence[str] | None = None, shows_tokens: bool = True
    ) -> Example:
        """The inputs that were given, with what is needed to show them."""
        from graphtap.inputs import examples

        source, prompts = model.source, self.prompts()
        given = self.arrays(model, list(model.inputs) if needed is None else needed)
        if not prompts:
            self._check_no_chat()
            recipe = self.recipe(model) if given.has_images else None
            found = examples.Example(given.inputs, given.notes, given.files, recipe)
            return examples.with_tokenizer(source, found, self.tokenizer, shows_tokens)
        made = examples.from_texts(source, prompts, self.tokenizer, self.chat, needed, given.inputs)
        return dataclasses.replace(
            made, notes=given.notes + made.notes, files=given.files + made.files
        )

    def _check_no_chat(self) -> None:
        if self.chat:
            raise InputError("`--chat` is for texts. Give one with `--text`.")

    def preparation(self, model: Model) -> Any:
        """The argument `preprocess` that these options stand for. None leaves it to the model."""
        for_images = self.preprocess or self.mean or self.std or self.bgr
        return self.recipe(model) if for_images else self.tokenizer

    def recipe(self, model: Model) -> Recipe:
        from graphtap.inputs.images import recipe_for

        return recipe_for(model.source, self.preprocess, self.mean, self.std, self.bgr)

    def run(
        self, model: Model, needed: Sequence[str], call: Callable[[dict[str, Any]], T]
    ) -> tuple[Given, T]:
        """Call with the inputs that were given, or with synthetic ones for those `needed`."""
        from graphtap.inputs import caches, input_files, sizes, synthetic
        from graphtap.results import brief

        source = model.source
        chosen = sizes.chosen_sizes(source, self.dims)
        if self.is_given:
            found = self.example(model, needed, shows_tokens=False)
            given = input_files.Given(found.inputs, found.files, found.notes, bool(found.recipe))
            try:
                return given, call(given.inputs)
            except InputError as error:
                origins = listing([*self.inputs, *(["--text"] if self.texts else [])])
                raise InputError(f"{error}\nThe inputs came from {origins}.") from error
        self._check_no_chat()
        inputs, result = synthetic.run_on_synthetic(source, call, needed, chosen)
        cached = caches.cache_inputs(source)
        made = listing(f"{name} {brief(x)}" for name, x in inputs.items() if name not in cached)
        notes = [f"No --input was given, so these are made up (seeded, random): {made}."]
        notes += of_kind(source.notes, NoteKind.ASSUMED_SHAPE)
        return input_files.Given(inputs, notes=notes if inputs else []), result


def _is_text_file(argument: str) -> bool:
    """Whether an argument of `--input` is a text file, and not NAME=TEXT."""
    return argument.lower().endswith(".txt") and ("=" not in argument or os.path.isfile(argument))


dims = click.option(
    "--dim",
    "dims",
    multiple=True,
    callback=_sizes,
    metavar="NAME=N",
    help="The size of a dynamic dimension.",
)
_FEEDING = (
    click.option(
        "--input",
        "-i",
        "inputs",
        multiple=True,
        metavar="[NAME=]FILE",
        help="A .npy, .npz, .safetensors or image file, NAME=NUMBER or NAME=TEXT. Else made up.",
    ),
    dims,
    click.option(
        "--preprocess",
        type=click.Choice(["imagenet", "unit", "raw"]),
        help="How to prepare images. By default, as the model says, or unit: 0 to 1.",
    ),
    click.option(
        "--mean", callback=_numbers, metavar="R,G,B", help="What to subtract from images."
    ),
    click.option("--std", callback=_numbers, metavar="R,G,B", help="What to divide images by."),
    click.option("--bgr", is_flag=True, help="Give images as blue, green, red."),
    click.option(
        "--tokenizer",
        metavar="FILE",
        help="A tokenizer.json, for text. By default, the model's own.",
    ),
)
_CHAT = click.option("--chat", is_flag=True, help="Apply the model's chat template to each text.")
feeding = group("feeding", InputOptions, *_FEEDING)
# The same without `--input`, for a command that takes none.
preparing = group("feeding", InputOptions, *_FEEDING[1:])
# The same, for a command that can run a single text.
prompting = group(
    "feeding",
    InputOptions,
    *_FEEDING,
    click.option(
        "--text", "texts", multiple=True, metavar="TEXT", help="A text. Several make a batch."
    ),
    _CHAT,
)
# For one that reads a data set, which may be of prompts.
feeding_with_chat = group("feeding", InputOptions, *_FEEDING, _CHAT)

_LOSSES = {"cross-entropy": CrossEntropy, "mse": MeanSquaredError, "top-class": TopClass}


@dataclass
class ObjectiveOptions:
    """The options that give the objective."""

    grad: str | None
    loss: str | None
    labels: str | None

    def objective(self, read: Callable[[str | None], Any] | None = None) -> Any:
        """The argument `grad` of a tap. `read` replaces the text of `--grad`."""
        grad = self.grad if read is None else read(self.grad)
        return _LOSSES[self.loss](grad) if self.loss else grad

    def read_labels(self) -> Any:
        from graphtap.inputs.input_files import read_one

        return None if self.labels is None else read_one(self.labels, "labels")


differentiating = group(
    "differentiating",
    ObjectiveOptions,
    click.option(
        "--grad",
        metavar="EXPR",
        help="Give the gradients of this sum, as in 'logits[:, 3] - logits[:, 5]'. "
        "With --loss, the tensor that it reads.",
    ),
    click.option(
        "--loss", type=click.Choice(list(_LOSSES)), help="Give the gradients of this loss."
    ),
    click.option("--labels", metavar="FILE|N,N…", help="The labels of the loss."),
)
