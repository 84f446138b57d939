"""A tensor that stays where the runtime computed it."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_ir as ir

from graphtap.graph.facts import Array


class DeviceArray:
    """A tensor on its device. `from_dlpack` shares its memory, and `numpy.asarray` copies it."""

    def __init__(self, value: Any, session: object) -> None:
        # The session is kept because its provider owns the memory.
        self.runtime_value, self._session = value, session
        self.shape: tuple[int, ...] = tuple(value.shape())
        self.dtype = ir.DataType(value.element_type()).numpy()
        self.device: str = value.device_name()

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __repr__(self) -> str:
        return f"{self.dtype}[{','.join(map(str, self.shape))}] on {self.device}"

    def __dlpack__(self, *, stream: Any = None, **options: Any) -> Any:
        if options.get("copy") or options.get("dl_device") not in (None, self.__dlpack_device__()):
            raise BufferError("this tensor can only be shared where it is.")
        # The run has ended, so no stream needs to wait for it.
        return self.runtime_value.__dlpack__()

    def __dlpack_device__(self) -> tuple[int, int]:
        if self.device == "webgpu":
            raise BufferError("DLPack cannot share a WebGPU buffer. `numpy.asarray` copies it.")
        device: tuple[int, int] = self.runtime_value.__dlpack_device__()
        return device

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.runtime_value.numpy(), dtype)
