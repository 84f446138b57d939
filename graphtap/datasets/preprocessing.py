"""Decodes the samples of a data set, and fits them to one model."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from graphtap.datasets.fingerprints import digest, record_fields
from graphtap.datasets.samples import Chunk, Samples
from graphtap.datasets.sources.arrays import is_shared
from graphtap.errors import InputError, listing
from graphtap.formats.source import Source
from graphtap.graph import facts
from graphtap.graph.facts import Array, DataType
from graphtap.inputs import audio, feeds, images, masks, text
from graphtap.inputs.image_files import eight_bit, on_white, open_image
from graphtap.inputs.image_recipe import Recipe
from graphtap.inputs.input_files import read_one
from graphtap.inputs.sample_axis import input_axis, stacked
from graphtap.inputs.text import is_tokenizer

_LABELS_NOT_REDUCED = (
    "The processor's do_reduce_labels is not followed: masks are read as they are, so their "
    "numbers must be the model's classes."
)


@dataclass(frozen=True)
class PreprocessingSettings:
    """The settings by which samples become inputs. It is plain data, so it can go to a worker."""

    # `arrays`, `files`, `images`, `encoded`, `texts`, or `batches` for an iterable.
    kind: str
    # A preset's name, a Recipe, a tokenizer or its path, or a function of one sample.
    preprocess: Any = None
    # Sizes for the dynamic dimensions of images.
    sizes: Mapping[str, int] = field(default_factory=dict)
    binary_masks: bool = False
    chat: bool = False
    # For audio: the rate that the user says the model takes, and that of the first clip.
    sample_rate: int | None = None
    first_rate: int | None = None
    # Inputs that are the same for every sample.
    constants: Mapping[str, Array] = field(default_factory=dict)

    @property
    def function(self) -> Any:
        given = self.preprocess
        return given if callable(given) and not is_tokenizer(given) else None


class _Unreadable(InputError):
    """An error in one sample, which a run may skip."""


class Preprocessor:
    """Turns a `Chunk` into `Samples` for one model. It can be called from any thread."""

    def __init__(
        self,
        settings: PreprocessingSettings,
        source: Source,
        needed: Sequence[str],
        skip_bad: bool = False,
    ) -> None:
        self.settings, self._source, self.skip_bad = settings, source, skip_bad
        # A plan that reads only weights needs no input, and its samples are still counted.
        needed = list(needed) or [str(value.name) for value in source.model.graph.inputs]
        self._needed = [name for name in needed if name not in settings.constants]
        if settings.constants:
            feeds.by_name(source, settings.constants, needed)
        if needed and not self._needed:
            raise InputError(
                f"{listing(map(repr, needed))} would come from the data set and from `--input` "
                "(`constants=`). Give one, not both."
            )
        self._notes: dict[str, None] = {}
        saved = source.description
        if settings.function and (saved.images or saved.tokenizer or saved.audio):
            self._notes[f"`preprocess` overrides what {source.name} was saved with."] = None
        elif saved.function and not settings.function and settings.kind != "batches":
            self._notes[
                f"Warning: {source.name} was tuned on samples that the Python function "
                f"{saved.function} prepared. Prepare these in the same way, with `preprocess=`."
            ] = None

    @property
    def notes(self) -> list[str]:
        """What was done to the samples so far."""
        return list(self._notes)

    @property
    def has_images(self) -> bool:
        """Whether any image was fitted to the model so far."""
        return "_fitter" in vars(self) or "_plain_fitter" in vars(self)

    @property
    def audio_recipe(self) -> audio.AudioRecipe | None:
        """How audio was prepared, if any was so far."""
        return self._audio.recipe if "_audio" in vars(self) else None

    @functools.cached_property
    def _audio(self) -> audio.AudioFitter:
        settings = self.settings
        if settings.preprocess is not None:
            raise InputError(
                "the data is audio, and the preprocessing that was given is not for it."
            )
        rates = (int(x.flat[0]) for n, x in settings.constants.items() if n in audio.RATE_INPUTS)
        rate = settings.sample_rate or next(rates, None)
        fitter = audio.AudioFitter(self._source, self._needed, rate, settings.first_rate or 0)
        self._notes[fitter.about] = None
        return fitter

    @property
    def recipe(self) -> Recipe | None:
        """How images were prepared, if any were so far."""
        return self._fitter[1].recipe if "_fitter" in vars(self) else None

    def __call__(self, chunk: Chunk) -> Samples:
        samples = self._prepared(chunk)
        for name, array in self.settings.constants.items():
            if name in samples.inputs:
                raise InputError(
                    f"{name!r} is in the data set, and a constant. Give one, not both."
                )
            if is_shared(self._source, name, array.shape):
                samples.inputs[name] = array
            elif len(samples):
                samples.inputs[name], samples.axes[name] = self._batched(
                    name, [array] * len(samples)
                )
        return samples

    def _prepared(self, chunk: Chunk) -> Samples:
        if self.settings.kind == "batches" and isinstance(chunk.items, dict):
            axes: dict[str, int | None] = {
                name: input_axis(self._source, name) for name in chunk.items
            }
            inputs = chunk.items | chunk.shared
            return Samples(chunk.index, chunk.rows, chunk.ids, inputs, chunk.labels, axes)
        samples = Samples(chunk.index, chunk.rows, chunk.ids, dict(chunk.shared), chunk.labels)
        if self.settings.kind == "arrays" and self.settings.preprocess is None:
            columns = chunk.items
        elif self.settings.kind == "batches" or (
            self.settings.kind == "texts" and not self.settings.function
        ):
            columns = self._texts(chunk.items)
        else:
            columns = self._each(chunk, samples)
            samples.inputs |= self._audio.shared if self.audio_recipe else {}
        for name, column in columns.items():
            samples.inputs[name], samples.axes[name] = self._batched(name, column)
        return samples

    def fingerprint(self, first: Chunk) -> str:
        """A hash of the preprocessing. A function is identified by its first result."""
        settings, items = self.settings, first.items
        found: Any = None
        if settings.function and settings.kind != "batches":
            for place in range(len(first.ids)):
                with contextlib.suppress(_Unreadable):
                    return digest(self._one(first, place)[0])
        elif settings.kind in ("texts", "batches"):
            if isinstance(items, list) and not self._takes_strings:
                found = self._tokenizer.identity()
                if settings.chat:
                    found = found, self._tokenizer.encode(["?"], as_chat=True)[0].ids
        elif settings.first_rate:
            found = dataclasses.astuple(self._audio.recipe)
        elif (
            settings.preprocess
            or settings.kind in ("images", "encoded")
            or (first.files and not _is_array(items[0]))
        ):
            found = record_fields(self._fitter[1].recipe)
        constants = [settings.constants] if settings.constants else []
        return digest(found, settings.sizes, settings.binary_masks, *constants)

    def portable(self) -> PreprocessingSettings:
        """The settings, with what was found beside the model filled in, for another process."""
        settings = self.settings
        if settings.preprocess is None and settings.kind in ("files", "images", "encoded"):
            if self.recipe is not None and self.recipe.processor:
                return replace(settings, preprocess=images.recipe_for(self._source))
        elif settings.preprocess is None and "_tokenizer" in vars(self):
            return replace(settings, preprocess=text.find_tokenizer(self._source))
        return settings

    def picture(self, path: str) -> Any:
        """The part of an image file that the model is given, at the file's own resolution."""
        image = on_white(open_image(Path(path))).convert("RGB")
        return self._fitter[1].visible_part(image)

    def _batched(self, name: str, column: Any) -> tuple[Any, int | None]:
        """A column of samples as the input takes it, and the axis that they are on."""
        shape, axis = facts.shape_of(self._source.values[name]), input_axis(self._source, name)
        if shape is not None and np.ndim(column[0]) == len(shape):
            if shape and np.shape(column[0])[axis] == 1:
                column = [np.squeeze(sample, axis) for sample in column]
            else:
                self._notes[f"{name!r} has no axis for samples, so each has a run to itself."] = (
                    None
                )
                return [np.asarray(sample) for sample in column], None
        if shape is not None and np.ndim(column[0]) < len(shape) - 1:
            column = self._widened(name, column)
        axis = min(axis, np.ndim(column[0]))
        if axis:
            moved = f"Samples are read along the first axis, and go to axis {axis} of {name!r}."
            self._notes[moved] = None
        if isinstance(column, list):
            return stacked(column, axis), axis
        return np.ascontiguousarray(np.moveaxis(column, 0, axis)), axis

    def _widened(self, name: str, column: Any) -> Any:
        """Samples with the axes of size 1 that they lack, as the channels of a grey image."""
        value = self._source.values[name]
        sizes = [
            n
            for a, n in enumerate(facts.shape_of(value) or ())
            if a != input_axis(self._source, name)
        ]
        ones = [a for a, size in enumerate(sizes) if size == 1]
        if np.ndim(column[0]) + len(ones) != len(sizes):
            # A call would take the whole batch for one sample.
            raise InputError(
                f"a sample has shape {list(np.shape(column[0]))}, with too few axes for input "
                f"{name!r}, which is {feeds.signature(value)}. Samples go along the first axis. "
                "If they are pixels, `--preprocess` (`preprocess=`) fits them to the model."
            )
        if isinstance(column, list):
            return [np.expand_dims(sample, ones) for sample in column]
        return np.expand_dims(column, [a + 1 for a in ones])

    @property
    def _takes_strings(self) -> bool:
        return all(self._source.values[name].dtype == DataType.STRING for name in self._needed)

    def _texts(self, texts: Sequence[str]) -> Mapping[str, Any]:
        if self._takes_strings:
            return feeds.by_name(self._source, np.array(texts, object), self._needed)
        return self._tokenizer.arrays(self._tokenizer.encode(texts, self.settings.chat))

    @functools.cached_property
    def _tokenizer(self) -> text.TextFitter:
        given = self.settings.preprocess
        if given is not None and not is_tokenizer(given):
            raise InputError(
                "the data is text, and the preprocessing that was given is for images."
            )
        fitter = text.TextFitter(
            self._source, self._needed, given or text.find_tokenizer(self._source)
        )
        self._notes[fitter.about] = None
        return fitter

    @functools.cached_property
    def _fitter(self) -> tuple[str, images.ImageFitter]:
        name, fitter = self._image_fitter(self.settings.preprocess)
        order = ", as BGR" if fitter.recipe.bgr else ""
        self._notes[f"Images are {fitter.recipe.description}{order}."] = None
        return name, fitter

    def _image_fitter(self, given: Any) -> tuple[str, images.ImageFitter]:
        """The input that takes the images, and their preprocessing by a preset or a recipe."""
        source = self._source
        if is_tokenizer(given):
            raise InputError("a tokenizer was given, and the data is not text.")
        able = [name for name in self._needed if images.takes_images(source, name)]
        if len(able) > 1:
            raise InputError(f"cannot tell which input takes the images: {listing(able)}.")
        name = (able or self._needed)[0]
        recipe = given if isinstance(given, Recipe) else images.recipe_for(source, given)
        return name, images.ImageFitter(source, name, recipe, self.settings.sizes)

    def _each(self, chunk: Chunk, samples: Samples) -> dict[str, list[Any]]:
        """The inputs of the readable samples, by name. The others go in `samples.skipped`."""
        kept = {}
        for place, own in enumerate(chunk.ids):
            try:
                kept[place] = self._one(chunk, place)
            except _Unreadable as error:
                if not self.skip_bad:
                    hint = "Mend it, or pass `--skip-bad` (`skip_bad=True`) to go on without it."
                    raise InputError(f"{error}\n{hint}") from error.__cause__
                samples.skipped.append((own, str(error)))
        samples.rows, samples.ids = chunk.rows[list(kept)], [chunk.ids[place] for place in kept]
        if isinstance(chunk.labels, list):
            samples.labels = stacked([mask for _, mask in kept.values()])
        elif chunk.labels is not None:
            samples.labels = chunk.labels[list(kept)]
        names = next(iter(kept.values()))[0] if kept else ()
        return {name: [inputs[name] for inputs, _ in kept.values()] for name in names}

    def _one(self, chunk: Chunk, place: int) -> tuple[dict[str, Any], Any]:
        """The inputs of one sample, and its mask."""
        if isinstance(chunk.items, dict):
            named = {name: array[place] for name, array in chunk.items.items()}
            sample: Any = named if len(named) > 1 else next(iter(named.values()))
        else:
            sample = chunk.items[place]
        is_image = self.settings.kind == "images"
        if self.settings.kind in ("files", "encoded"):
            with _reading():
                sample = decoded(sample, chunk.ids[place])
            is_image = hasattr(sample, "getbands")
        if isinstance(sample, audio.Clip):
            if not self.settings.function:
                return self._audio(sample), None
            sample = audio.resampled(sample, self.settings.sample_rate or sample.rate)
        fit = None
        if self.settings.function:
            sample = self._applied(sample, is_image, chunk.ids[place])
            is_image = hasattr(sample, "getbands")
        if is_image or (self.settings.preprocess is not None and not self.settings.function):
            name, fitter = self._fitter if not self.settings.function else self._plain_fitter
            image = _as_image(sample)
            sample = {name: fitter(image)}
            fit = functools.partial(fitter.fit_mask, image=image)
            if fitter.recipe.reduces_labels and isinstance(chunk.labels, list):
                self._notes[_LABELS_NOT_REDUCED] = None

        free = [name for name in self._needed if name not in chunk.shared]
        named = feeds.by_name(self._source, sample, free)
        inputs = {name: feeds.as_array(value, f"input {name!r}") for name, value in named.items()}
        if not isinstance(chunk.labels, list):
            return inputs, None
        with _reading():
            return inputs, masks.read_mask(chunk.labels[place], self.settings.binary_masks, fit)

    @functools.cached_property
    def _plain_fitter(self) -> tuple[str, images.ImageFitter]:
        """The default image preprocessing, for an image that a `preprocess` function returned."""
        name, fitter = self._image_fitter(None)
        if fitter.recipe.unfollowed:
            self._notes[f"Images that `preprocess` returns are {fitter.recipe.description}."] = None
        return name, fitter

    @functools.cached_property
    def _channels(self) -> int:
        return self._image_fitter("unit")[1].channels

    def _applied(self, sample: Any, is_image: bool, own: Any) -> Any:
        if is_image:
            # Functions are written for the one mode that the model takes.
            grey = False
            with contextlib.suppress(InputError):
                grey = self._channels == 1
            sample = on_white(eight_bit(sample)).convert("L" if grey else "RGB")
        try:
            return self.settings.function(sample)
        except Exception as error:
            error.add_note(f"This happened in `preprocess`, on the sample {own!r}.")
            raise


def decoded(sample: Any, own: Any) -> Any:
    """An image, an array or a clip, from a path or from a table's cell."""
    if audio.is_audio(sample):
        return audio.read_clip(sample)
    if isinstance(sample, str):
        return read_one(sample) if _is_array(sample) else open_image(Path(sample))
    if hasattr(sample, "getbands"):
        return sample
    if not isinstance(sample, bytes):
        raise InputError(f"the sample {own!r} has no image or audio.")
    return open_image(Path(f"the sample {own!r}"), sample)


def _is_array(path: str) -> bool:
    return path.lower().endswith(".npy")


@contextlib.contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise _Unreadable(str(error)) from error


def _as_image(sample: Any) -> Any:
    from PIL import Image

    if isinstance(sample, Image.Image):
        return sample if sample.mode in ("L", "RGB", "RGBA") else eight_bit(sample)
    pixels = np.asarray(sample)
    if pixels.ndim == 3 and pixels.shape[2] not in (1, 3, 4):
        pixels = np.moveaxis(pixels, 0, 2)
    if (
        pixels.dtype != np.uint8
        or pixels.ndim < 2
        or pixels.shape[2:] not in ((), (1,), (3,), (4,))
    ):
        raise InputError(
            "preprocessing is for images, or arrays of uint8 pixels, and a sample is "
            f"{pixels.dtype}{list(np.shape(sample))}. Leave it out, or give a function."
        )
    return Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)
