"""An explanation as lines for a terminal, as a picture, and as a page."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from markupsafe import Markup
from PIL import Image, ImageDraw, ImageFont

from graphtap.errors import InputError, listing
from graphtap.formats.files import atomic, check_writable
from graphtap.graph.facts import Array
from graphtap.render import html
from graphtap.render.canvas import FAINT, INK, shortened
from graphtap.render.colours import RISING, SIGNED, coloured, data_url
from graphtap.render.terminal import number, safe

if TYPE_CHECKING:
    from graphtap.analysis.saliency import Explanation

_TITLES = {
    "gradcam": "Grad-CAM",
    "layercam": "LayerCAM",
    "gradient": "Gradient",
    "integrated": "Integrated gradients",
}
_SIDE, _GAP = 448, 16
_WIDTH = 2 * _SIDE + _GAP
# More samples would make a picture too tall to open.
_MOST_SAMPLES = 32
_FONTS = ("DejaVuSans.ttf", "Arial Unicode.ttf", "arial.ttf", "LiberationSans-Regular.ttf")


def title(found: Explanation) -> str:
    return f"{_TITLES[found.method]} at {found.layer}"


def _caption(found: Explanation, sample: int) -> str:
    text = f"{found.labels[sample]}: score {number(found.score[sample])}"
    if found.box is not None:
        text += f", box {', '.join(str(round(x)) for x in found.box[sample])}"
    if found.completeness_error is None or found.baseline_score is None:
        return text
    error, start = found.completeness_error[sample], found.baseline_score[sample]
    rise = abs(found.score[sample] - start)
    share = f" ({abs(error) / rise:.1%})" if rise else ""
    return (
        f"{text}, from {number(start)} at the baseline; completeness error {number(error)}{share}"
    )


def lines(found: Explanation) -> list[str]:
    rows = [f"{title(found)}, for {found.output}"]
    for sample, heat in enumerate(found.map[:_MOST_SAMPLES]):
        rows.append(_caption(found, sample))
        if heat.ndim == 1:
            names = found.tokens[sample] if found.tokens else range(len(heat))
            order = np.argsort(-np.abs(heat[: len(names)]), kind="stable")[:6]
            strongest = (f"{_visible(str(names[i]))} {heat[i]:+.3g}" for i in order)
            rows.append(f"  strongest: {listing(strongest)}")
    if len(found.map) > _MOST_SAMPLES:
        rows.append(f"These are the first {_MOST_SAMPLES} of {len(found.map):,} samples.")
    return [safe(row) for row in (*rows, *found.notes)]


def _visible(token: str) -> str:
    """A token without the spaces around it. One that is nothing else goes in quotes."""
    return token.strip(" ") if token.strip() else repr(token)


def check_suffix(path: Path) -> None:
    if path.suffix.lower() not in (".png", ".html", ".onnx"):
        raise InputError(
            f"a map is written as a picture, a page or a model: {path} must end in .png or .html, "
            "or in .onnx."
        )


def save(found: Explanation, path: Path) -> None:
    check_suffix(path)
    if path.suffix.lower() == ".html":
        page = html.render("explanation.html", title=title(found), body=fragment(found))
        html.write(path, page, found.source_files)
        return
    check_writable(path, found.source_files)
    with atomic(path) as partial:
        picture(found).save(partial, "PNG")


def fragment(found: Explanation) -> Markup:
    """An explanation as HTML. Tokens stay text, so the browser finds a font for any script."""
    samples = []
    for sample in range(len(found.map[:_MOST_SAMPLES])):
        tokens = list(_tokens(found, sample)) if found.tokens else None
        image = None if found.tokens else data_url(_panel(found, sample))
        samples.append({"caption": _caption(found, sample), "tokens": tokens, "image": image})
    return html.render("explained.html", samples=samples, notes=[_key(found), *found.notes])


def _key(found: Explanation) -> str:
    if found.method == "integrated":
        return "Red raises the score, and blue lowers it."
    return "Brighter matters more." if found.images is not None else "Darker matters more."


def picture(found: Explanation) -> Image.Image:
    parts = []
    for sample in range(len(found.map[:_MOST_SAMPLES])):
        parts += [_text(_caption(found, sample), 17, INK), _panel(found, sample)]
    parts.append(_text(f"{title(found)}. {_key(found)}", 14, FAINT))
    height = sum(part.height + _GAP // 2 for part in parts)
    sheet, y = Image.new("RGB", (_WIDTH + 2 * _GAP, height + 3 * _GAP // 2), "white"), _GAP
    for part in parts:
        sheet.paste(part, (_GAP, y))
        y += part.height + _GAP // 2
    return sheet


@functools.cache
def _font(size: int) -> Any:
    for name in _FONTS:
        with contextlib.suppress(OSError):
            return ImageFont.truetype(name, size)
    return ImageFont.load_default(size)


def _text(text: str, size: int, ink: str) -> Image.Image:
    return _flowed([(word, "white", ink) for word in text.split(" ")], size, 0)


def _flowed(words: Sequence[tuple[str, str, str]], size: int, padding: int) -> Image.Image:
    """Words, with their background and text colours, broken into lines."""
    font, step = _font(size), round(size * 1.35) + 3 * padding
    placed, x, y = [], 0.0, 0
    for word, paper, ink in words:
        text = shortened(safe(word), 80)
        width = font.getlength(text) + 2 * padding
        if x and x + width > _WIDTH:
            x, y = 0, y + step
        placed.append((x, y, width, text, paper, ink))
        x += width + size / 3
    image = Image.new("RGB", (_WIDTH, y + step), "white")
    pen = ImageDraw.Draw(image)
    for x, y, width, text, paper, ink in placed:
        pen.rounded_rectangle((x, y, x + width, y + step - padding - 1), 4, paper)
        pen.text((x + padding, y + padding), text, ink, font)
    return image


def _shares(heat: Array, clipped: bool = False) -> Array:
    """A map scaled from -1 to 1. Unless `clipped`, a few pixels of a gradient dwarf the rest."""
    size = np.abs(heat)
    top = (np.quantile(size, 0.99) if clipped else 0) or size.max(initial=0) or 1
    shares: Array = np.clip(heat / top, -1, 1)
    return shares


def _tokens(found: Explanation, sample: int) -> Iterator[tuple[str, str, str]]:
    words = (found.tokens or [])[sample]
    for word, share in zip(words, _shares(found.map[sample]), strict=False):
        paper = f"#{coloured((share + 1) / 2, SIGNED).tobytes().hex()}"
        # Byte-level and SentencePiece tokenizers write the space before a word as a letter.
        yield _visible(word.lstrip("Ġ▁") or word), paper, "white" if abs(share) > 0.7 else INK


def _panel(found: Explanation, sample: int) -> Image.Image:
    heat = found.map[sample]
    if found.tokens:
        return _flowed(list(_tokens(found, sample)), 19, 4)
    if heat.ndim < 2:
        return _bars(np.ravel(heat))
    shares = _shares(heat, not found.method.endswith("cam"))
    if found.images is None:
        # Of a volume, each place shows its strongest slice.
        slices = shares.reshape(-1, *shares.shape[-2:])
        flat = np.take_along_axis(slices, np.abs(slices).argmax(0)[None], 0)[0]
        return _side_by_side(coloured((flat + 1) / 2, SIGNED))
    image = found.images[sample]
    grey = image.mean(-1, keepdims=True)
    if found.method == "integrated":
        colours, cover, under = (
            coloured(np.sign(shares) / 2 + 0.5, SIGNED),
            np.abs(shares),
            165 + grey * 0.35,
        )
    elif found.method == "gradient":
        colours, cover, under = coloured(shares, RISING), 0.75 + shares / 4, grey
    else:
        colours, cover, under = (
            coloured(shares, RISING),
            np.full(shares.shape, 0.6),
            (image + grey) / 2,
        )
    over = under * (1 - cover[..., None]) + colours * cover[..., None]
    panel = _side_by_side(image, np.rint(over).astype(np.uint8))
    if found.box is not None:
        zoom, pen = _SIDE / max(image.shape[:2]), ImageDraw.Draw(panel)
        corners = np.sort(found.box[sample].reshape(2, 2).clip(0, image.shape[1::-1]), 0) * zoom
        for left in (0, round(image.shape[1] * zoom) + _GAP):
            for colour, width in ((INK, 4), ("white", 2)):
                pen.rectangle(np.add(corners, (left, 0)).ravel().tolist(), None, colour, width)
    return panel


def _side_by_side(*arrays: Array) -> Image.Image:
    rows, columns = arrays[0].shape[:2]
    zoom = _SIDE / max(rows, columns)
    size = max(round(columns * zoom), 8), max(round(rows * zoom), 8)
    # A tiny image is clearer with its pixels left square.
    resample = Image.Resampling.NEAREST if zoom >= 6 else Image.Resampling.BICUBIC
    panel = Image.new("RGB", (_WIDTH, size[1]), "white")
    for place, array in enumerate(arrays):
        panel.paste(Image.fromarray(array).resize(size, resample), (place * (size[0] + _GAP), 0))
    return panel


def _bars(heat: Array) -> Image.Image:
    """A bar for each feature. In a long signal, each shows the strongest of its neighbours."""
    groups = np.array_split(np.arange(len(heat)), min(len(heat), _WIDTH // 2))
    shares = _shares(np.array([heat[g[np.abs(heat[g]).argmax()]] for g in groups]))
    high = 90
    zero = high if shares.min() < 0 else 2 * high
    panel = Image.new("RGB", (_WIDTH, 2 * high + 22), "white")
    pen, step = ImageDraw.Draw(panel), min(_WIDTH / len(groups), 60)
    for place, share in enumerate(shares):
        left, (top, bottom) = place * step, sorted((zero, zero - share * zero))
        pen.rectangle((left, top, left + step * 0.8, bottom), SIGNED[-1 if share > 0 else 0])
        if not place % -(-50 // int(step)):
            pen.text((left, 2 * high + 5), str(groups[place][0]), FAINT, _font(12))
    pen.line((0, zero, len(groups) * step, zero), FAINT)
    return panel
