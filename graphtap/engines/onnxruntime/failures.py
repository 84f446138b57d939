"""Turns a session's failures into errors that name the cause and the next step."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from graphtap.engines import Runtime
from graphtap.engines.onnxruntime import cuda, versions
from graphtap.engines.onnxruntime.library import INSTALL_CUDA, import_runtime, plain_message
from graphtap.engines.onnxruntime.providers import CPU, Provider
from graphtap.errors import DeviceError, GraphtapError, ModelError, listing

OUT_OF_MEMORY = re.compile("Failed to allocate|bad_alloc")
_TRY_CPU = "The CPU may run it: try `--device cpu`, without `--provider`."
_NO_DEVICE = re.compile(
    r"CUDA failure|CUBLAS failure|cudnn|libcu|adapter|provider option|Failed to load library",
    re.IGNORECASE,
)
_MISSING_LIBRARY = re.compile(r"libcu|cudnn\b.*(unavailable|not available|load)", re.IGNORECASE)


@dataclass(frozen=True)
class Failures:
    """The errors of one model on its providers."""

    name: str
    runtime: Runtime
    providers: list[Provider]

    def not_started(self) -> DeviceError:
        """The runtime has opened the model without the provider that was asked for."""
        return DeviceError(
            f"{self.providers[0].name} did not start on {self.runtime.device}: its driver or "
            "libraries are missing or of another version, or there is no such device. "
            f"{self._advice()}"
        )

    def on_opening(self, cause: Exception) -> GraphtapError:
        text, version = plain_message(cause), import_runtime().__version__
        if match := re.search(r"Opset (\d+) is under development.*?till opset (\d+)", text):
            return ModelError(
                f"{self.name} uses opset {match[1]}, and ONNX Runtime {version} stops at opset "
                f"{match[2]}. Upgrade onnxruntime, or export the model with an older opset."
            )
        unknown = r"(\S*:\S+?)\(-?\d+\) is not a registered|No Op registered for (\S+)"
        if match := re.search(unknown, text):
            return ModelError(
                f"{self.name} uses the operator {(match[1] or match[2]).lstrip(':')}, which ONNX "
                f"Runtime {version} does not know at this opset. If it comes from a library, pass "
                "`--custom-ops LIB` (`custom_ops=` in Python)."
            )
        if needs := versions.remedy(text, {}):
            return ModelError(f"{self.name} cannot be opened: {needs} The runtime says: {text}")
        if (provider := self.providers[0].name) == CPU:
            newer = ". A newer onnxruntime may have it." if "an implementation" in text else ""
            return ModelError(f"ONNX Runtime {version} cannot open {self.name}: {text}{newer}")
        if "install TensorRT" in text:
            return DeviceError(
                "TensorRT cannot be used: its libraries did not load. Install the version that "
                f"onnxruntime-gpu {version} was built for, and put its folder of libraries on "
                "LD_LIBRARY_PATH (PATH on Windows). `--device cuda` alone needs no TensorRT."
            )
        if _NO_DEVICE.search(text):
            return self._unusable(text)
        return ModelError(f"{provider} cannot open {self.name}: {text.rstrip('.')}. {_TRY_CPU}")

    def on_running(
        self, cause: Exception, feeds: Mapping[str, Any], cpu_takes_over: bool
    ) -> GraphtapError:
        """With `cpu_takes_over`, the failed node is tried on the CPU before the error is shown."""
        shapes = [f"{k} {list(v.shape)}" for k, v in feeds.items() if hasattr(v, "shape")]
        text, provider = plain_message(cause), self.providers[0].name
        # The runtime loads cuDNN only when the first convolution needs it.
        if provider != CPU and _MISSING_LIBRARY.search(text):
            return self._unusable(text)
        if OUT_OF_MEMORY.search(text):
            text += " Memory ran out: select fewer tensors, reduce them, or use a smaller batch."
        elif needs := versions.remedy(text, feeds):
            text = f"{needs} The runtime says: {text}"
        elif provider != CPU and not cpu_takes_over:
            text += f" It ran on {provider}. {_TRY_CPU}"
        return ModelError(f"{self.name} failed on {listing(shapes) or 'its inputs'}: {text}")

    def _unusable(self, why: str) -> DeviceError:
        return DeviceError(
            f"{self.runtime.place} cannot be used: {why.rstrip('.')}. {self._advice()}"
        )

    def _advice(self) -> str:
        if not cuda.is_among(self.providers):
            return "`graphtap devices` lists what can be used."
        missing = cuda.load_libraries()
        found = f"These did not load: {listing(missing)}. " if missing else ""
        return f"{found}Check `nvidia-smi`, and run {INSTALL_CUDA}."
