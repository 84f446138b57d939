"""A node's attributes, which MXNet stores as text. They are parsed, never evaluated."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import TypeVar

import onnx_ir as ir

from graphtap.graph.facts import DataType

T = TypeVar("T")

# By the code that stands for each in `.params` files and in `__dtype__`.
DTYPES = (
    *(DataType.FLOAT, DataType.DOUBLE, DataType.FLOAT16, DataType.UINT8, DataType.INT32),
    *(DataType.INT8, DataType.INT64, DataType.BOOL, DataType.INT16, DataType.UINT16),
    *(DataType.UINT32, DataType.UINT64, DataType.BFLOAT16),
)
_DTYPE_NAMES = {
    key: dtype for code, dtype in enumerate(DTYPES) for key in (str(code), dtype.numpy().name)
}
# Python 2 wrote long integers with an L.
_INT = re.compile(r"\s*([-+]?[0-9]{1,18})(?:L|\.0*)?\s*")
_LONGEST_TUPLE = 1024


class NodeError(ValueError):
    """A node is malformed, or does not fit its inputs. The message follows the node's name."""


class Attributes:
    """A node's attributes. Each method returns its default for one that is absent or `None`."""

    def __init__(self, texts: Mapping[str, str]) -> None:
        self.texts = {key: text for key, text in texts.items() if text.strip() != "None"}

    def __contains__(self, name: str) -> bool:
        return name in self.texts

    def _wrong(self, name: str, wanted: str) -> NodeError:
        return NodeError(f"has {name}={self.texts[name][:60]!r}, which is not {wanted}")

    def _absent(self, name: str, default: T | None) -> T:
        if default is None:
            raise NodeError(f"lacks the attribute {name!r}")
        return default

    def _whole(self, name: str, text: str, least: int | None) -> int:
        match = _INT.fullmatch(text)
        if match is None:
            raise self._wrong(name, "made of whole numbers")
        if least is not None and int(match[1]) < least:
            raise self._wrong(name, f"at least {least}")
        return int(match[1])

    def _real(self, name: str, text: str) -> float:
        try:
            return float(text)
        except ValueError:
            raise self._wrong(name, "made of numbers") from None

    def _items(self, name: str) -> list[str]:
        text = self.texts[name].strip()
        if text[:1] + text[-1:] in ("()", "[]"):
            text = text[1:-1].strip()
        if text.count(",") > _LONGEST_TUPLE:
            raise self._wrong(name, "a short tuple")
        return [item.strip() for item in text.removesuffix(",").split(",")] if text else []

    def integer(self, name: str, default: int | None = None, least: int | None = None) -> int:
        if name not in self:
            return self._absent(name, default)
        return self._whole(name, self.texts[name], least)

    def number(self, name: str, default: float | None = None) -> float:
        return self._real(name, self.texts[name]) if name in self else self._absent(name, default)

    def flag(self, name: str, default: bool = False) -> bool:
        text = self.texts.get(name, str(default)).strip().lower()
        if text not in ("true", "false", "1", "0"):
            raise self._wrong(name, "True or False")
        return text in ("true", "1")

    def choice(self, name: str, options: str, required: bool = False) -> str:
        """One of the words of `options`, of which the first is the default."""
        words = options.split()
        if name not in self:
            return self._absent(name, None if required else words[0])
        if self.texts[name] not in words:
            raise self._wrong(name, f"one of {', '.join(words)}")
        return self.texts[name]

    def integers(self, name: str, least: int | None = None) -> list[int]:
        """A tuple, which is empty by default."""
        items = self._items(name) if name in self else []
        return [self._whole(name, item, least) for item in items]

    def bounds(self, name: str) -> list[int | None]:
        """A tuple that may hold `None`."""
        items = self._items(name) if name in self else []
        return [None if item == "None" else self._whole(name, item, None) for item in items]

    def numbers(self, name: str, default: list[float]) -> list[float]:
        return [self._real(name, item) for item in self._items(name)] if name in self else default

    def dtype(self, name: str = "dtype", default: ir.DataType = DataType.FLOAT) -> ir.DataType:
        text = self.texts.get(name, "-1").strip()
        if text != "-1" and text not in _DTYPE_NAMES:
            raise self._wrong(name, "a type")
        return _DTYPE_NAMES.get(text, default)
