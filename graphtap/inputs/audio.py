"""Reads audio files, and fits them to a model that takes a waveform."""

from __future__ import annotations

import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from graphtap.errors import InputError
from graphtap.formats.description import damaged
from graphtap.formats.files import head
from graphtap.formats.source import Source
from graphtap.graph import facts
from graphtap.graph.facts import Array
from graphtap.inputs import feeds
from graphtap.inputs.companion_files import beside, optional_settings
from graphtap.inputs.sample_axis import input_axis

AUDIO_SUFFIXES = (".wav", ".flac", ".ogg", ".opus", ".mp3", ".aiff", ".aif")
RATE_INPUTS = ("sr", "sample_rate", "sampling_rate")


@dataclass(frozen=True)
class AudioRecipe:
    """Audio is mixed to mono, resampled, and perhaps brought to a mean of 0 and a variance of 1."""

    sample_rate: int
    normalise: bool = False


@dataclass(frozen=True)
class Clip:
    """One channel of numbers from -1 to 1."""

    wave: Array
    rate: int


def is_audio_file(name: str) -> bool:
    return name.lower().endswith(AUDIO_SUFFIXES)


def is_audio(sample: Any) -> bool:
    """Whether a path, a file's content or a table's cell is audio."""
    if isinstance(sample, bytes):
        is_mp3 = sample[:1] == b"\xff" and sample[1:2] >= b"\xe0"
        return (
            is_mp3
            or sample.startswith((b"fLaC", b"OggS", b"ID3", b"FORM"))
            or sample[8:12] == b"WAVE"
        )
    return isinstance(sample, Mapping) or (isinstance(sample, str) and is_audio_file(sample))


def read_clip(given: str | bytes | Mapping[str, Any]) -> Clip:
    """The sound in a file, in a file's content, or in a dict of `array` and `sampling_rate`."""
    if isinstance(given, Mapping):
        wave = np.asarray(given["array"], np.float32)
        mono = wave.mean(int(np.argmin(wave.shape))) if wave.ndim > 1 else wave
        return Clip(mono, int(given["sampling_rate"]))
    try:
        import soundfile
    except (ImportError, OSError) as cause:
        raise InputError('audio needs soundfile: `pip install "graphtap[audio]"`.') from cause
    name = given if isinstance(given, str) else "a cell"
    if isinstance(given, str):
        head(Path(given), InputError)
    try:
        file = given if isinstance(given, str) else io.BytesIO(given)
        channels, rate = soundfile.read(file, dtype="float32", always_2d=True)
    except soundfile.SoundFileError as cause:
        raise InputError(f"{name} cannot be read as audio: {cause}") from cause
    if not channels.size:
        raise InputError(f"{name} holds no sound.")
    return Clip(channels.mean(1), rate)


def own_recipe(source: Source) -> AudioRecipe | None:
    """The recipe that a model was saved with, or that of the feature extractor beside it."""
    if saved := source.description.audio:
        try:
            return AudioRecipe(**saved)
        except TypeError as cause:
            raise damaged(source.name, cause) from cause
    settings = optional_settings(beside(source, "preprocessor_config.json"))
    rate = settings.get("sampling_rate")
    return AudioRecipe(rate, bool(settings.get("do_normalize"))) if isinstance(rate, int) else None


class AudioFitter:
    """Turns clips into one sample of each input. `rate` is the user's, and `usual` the data's."""

    def __init__(self, source: Source, needed: Sequence[str], rate: int | None, usual: int) -> None:
        self._source, own = source, own_recipe(source)
        base = own or AudioRecipe(usual)
        self.recipe = replace(base, sample_rate=rate or base.sample_rate)
        self._masks = [name for name in needed if "mask" in name.lower()]
        self.shared = {n: np.array(self.recipe.sample_rate) for n in needed if n in RATE_INPUTS}
        others = [name for name in needed if name not in (*self._masks, *self.shared)]
        shapes = (self._sample_shape(name) for name in others)
        able = [
            n for n, shape in zip(others, shapes, strict=True) if sum(d != 1 for d in shape) == 1
        ]
        if len(others) != 1 or not able or not facts.is_float(source.values[able[0]]):
            raise InputError(
                f"{source.name} does not take just a waveform. Give a function that makes its "
                f"inputs from one, as `preprocess=`.\n{feeds.expected(source)}"
            )
        self._name = able[0]
        self._length = next(size for size in self._sample_shape(self._name) if size != 1)
        self.about = f"Audio is mono, at {self.recipe.sample_rate:,} Hz"
        self.about += ", and normalised" if self.recipe.normalise else ""
        self.about += f", cut or padded to {self._length:,} points." if self._length else "."
        if own is None and rate is None:
            self.about += " That is the first clip's rate: `--sample-rate` gives the model's."
        elif own is not None and own != self.recipe:
            self.about += f" That overrides the model's {own.sample_rate:,} Hz."

    def _sample_shape(self, name: str) -> list[int | None]:
        shape = facts.shape_of(self._source.values[name])
        sizes = [size if isinstance(size, int) else None for size in shape or ("batch", "time")]
        axis = input_axis(self._source, name)
        return sizes if len(sizes) == 1 else sizes[:axis] + sizes[axis + 1 :]

    def __call__(self, clip: Clip) -> dict[str, Array]:
        wave = resampled(clip, self.recipe.sample_rate)[: self._length]
        if self.recipe.normalise:
            wave = (wave - wave.mean()) / np.sqrt(wave.var() + 1e-7)
        arrays = {self._name: wave, **dict.fromkeys(self._masks, np.ones(len(wave), np.int64))}
        padding = (0, (self._length or len(wave)) - len(wave))
        return {
            name: np.pad(x, padding).reshape(
                [1 if n == 1 else -1 for n in self._sample_shape(name)]
            )
            for name, x in arrays.items()
        }


def resampled(clip: Clip, rate: int) -> Array:
    """The wave at another rate, without the frequencies that the lower one cannot hold."""
    if clip.rate == rate:
        return clip.wave
    # Whole periods of both rates keep the pitch exact, and the silence keeps the ends apart.
    period = clip.rate // np.gcd(clip.rate, rate)
    padded = -(-(len(clip.wave) + clip.rate // 10) // period) * period
    wave = (
        np.fft.irfft(np.fft.rfft(clip.wave, padded), padded * rate // clip.rate) * rate / clip.rate
    )
    return wave[: max(round(len(clip.wave) * rate / clip.rate), 1)].astype(np.float32)
