"""ONNX Runtime sessions: the device that was asked for or an error, and errors in plain words."""

from __future__ import annotations

import contextlib
import functools
import importlib.metadata
import os
import re
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from graphtap.engines import Runtime
from graphtap.engines.onnxruntime.device_array import DeviceArray
from graphtap.errors import DeviceError, GraphtapError, ModelError, listing
from graphtap.formats.onnx import writing
from graphtap.formats.onnx.weights import FileTensor, lending, tensor_holders
from graphtap.graph.rewrites.expose import is_native
from graphtap.graph.shapes.inference import Oracle
from graphtap.support.forks import never_free_in_children
from graphtap.support.memory import release, trim_heap

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
_SWAP = "`pip uninstall -y onnxruntime onnxruntime-gpu`, then `pip install onnxruntime-gpu`"
_SILENT = 4


def import_runtime() -> Any:
    # The runtime's telemetry starts a thread, for which a forked child waits forever as it exits.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    try:
        import onnxruntime

        onnxruntime.get_available_providers()
    except (ImportError, AttributeError) as cause:
        raise DeviceError(
            f"ONNX Runtime cannot be imported: {cause}. Its CPU and GPU packages share files, so "
            f"removing one breaks the other. Run {_SWAP} (or `pip install onnxruntime`)."
        ) from cause
    return onnxruntime


def _installed(package: str) -> bool:
    try:
        return bool(importlib.metadata.version(package))
    except importlib.metadata.PackageNotFoundError:
        return False


def providers(runtime: Runtime) -> list[tuple[str, dict[str, str]]]:
    """The provider that was asked for, then those for the nodes that it cannot run."""
    available = import_runtime().get_available_providers()
    names = [CPU] if runtime.gpu is None else [CUDA, CPU]
    if runtime.provider is not None:
        wanted = runtime.provider.lower().removesuffix("executionprovider") + "executionprovider"
        name = next((name for name in [*available, CUDA] if name.lower() == wanted), None)
        if name is None:
            raise DeviceError(
                f"this ONNX Runtime has no provider {runtime.provider!r}. "
                f"It has: {listing(available, 20)}."
            )
        if name == CPU and runtime.gpu is not None:
            raise DeviceError(f"the provider {CPU} cannot run on the device {runtime.device}.")
        names = list(dict.fromkeys([name, *names]))
    if CUDA in names and CUDA not in available:
        why = "the installed onnxruntime is the CPU build"
        if _installed("onnxruntime-gpu"):
            why = "the CPU package onnxruntime has overwritten the files of onnxruntime-gpu"
        raise DeviceError(f"CUDA cannot be used: {why}. Run {_SWAP}.")
    device = {"device_id": str(runtime.gpu or 0)}
    options = {
        CUDA: {**device, "use_tf32": str(int(runtime.tf32))},
        "TensorrtExecutionProvider": device,
    }
    return [(name, options.get(name, {})) for name in names]


def session_options(runtime: Runtime, optimise: bool) -> Any:
    ort = import_runtime()
    options = ort.SessionOptions()
    options.log_severity_level = _SILENT
    options.intra_op_num_threads = runtime.threads or 0
    # Threads that spin on after a run take the cores from whatever handles its results.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    # From the second run, this would take one large block beside what the first run left free.
    options.enable_mem_pattern = False
    if not optimise:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    for library in runtime.custom_ops:
        if not Path(library).is_file():
            raise ModelError(f"the custom operator library {library} does not exist.")
        try:
            options.register_custom_ops_library(str(Path(library).resolve()))
        except Exception as cause:
            raise ModelError(f"{library} cannot be loaded: {plain_message(cause)}") from cause
    return options


class Session:
    """An inference session. `name` is the name of the model, for errors."""

    def __init__(self, model: ir.Model, runtime: Runtime, name: str, optimise: bool = True) -> None:
        self.name = name
        self._runtime = runtime
        self._providers = providers(runtime)
        wanted = self._providers[0][0]
        if any(name == CUDA for name, _ in self._providers):
            _preload_cuda()
        self._lent: dict[str, Any] = {}
        if writing.stored_bytes(model, external=False) > writing.INLINE_LIMIT:
            with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
                writing.write(model, Path(folder, "model.onnx"))
                self._session = self._open(str(Path(folder, "model.onnx")), None, optimise)
        else:
            held = (tensor for tensor, *_ in tensor_holders(model.graph))
            base = next((str(t.base_dir) for t in held if isinstance(t, FileTensor)), None)
            # The runtime takes external weights from memory or from files, not from both.
            lends = base is None and wanted == CPU
            with contextlib.ExitStack() as stack:
                self._lent = stack.enter_context(lending(model.graph)) if lends else {}
                content = writing.to_proto(model).SerializeToString()
            self._session = self._open(content, base, optimise)
            # The runtime keeps a copy of the weights here only to fall back on another provider.
            self._session._model_bytes = None  # noqa: SLF001
        never_free_in_children(self._session)
        for array in self._lent.values():
            release(array)
        trim_heap()
        # The runtime falls back to the CPU with no more than a line in its log.
        if wanted not in self._session.get_providers():
            raise DeviceError(
                f"{wanted} did not start on {runtime.device}: its driver or libraries are missing "
                "or of another version, or there is no such device. For CUDA, check `nvidia-smi` "
                'and run `pip install "onnxruntime-gpu[cuda,cudnn]"`.'
            )
        self._outputs = [output.name for output in self._session.get_outputs()]
        self._quiet = import_runtime().RunOptions()
        self._quiet.log_severity_level = _SILENT

    def _open(self, model: bytes | str, folder: str | None, optimise: bool) -> Any:
        options = session_options(self._runtime, optimise)
        if self._lent:
            arrays = list(self._lent.values())
            options.add_external_initializers_from_files_in_memory(
                list(self._lent), arrays, [array.nbytes for array in arrays]
            )
            key = "session.use_external_initializer_file_buffers_directly"
            options.add_session_config_entry(key, "1")
        if folder is not None:
            key = "session.model_external_initializers_file_folder_path"
            options.add_session_config_entry(key, folder)
        try:
            return import_runtime().InferenceSession(
                model, options, self._providers, enable_fallback=False
            )
        except Exception as cause:
            if optimise:
                # Some fusions fail on a graph that exposes what they would remove.
                return self._open(model, folder, False)
            raise self._refusal(cause) from cause

    def _refusal(self, cause: Exception) -> GraphtapError:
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
        if re.search(r"CUDA failure|CUDNN failure|CUBLAS failure|libcu", text):
            return DeviceError(f"{self._runtime.device} cannot be used: {text}")
        return ModelError(f"ONNX Runtime {version} cannot open {self.name}: {text}")

    def run(self, feeds: Mapping[str, Any], keep_on_device: bool = False) -> dict[str, Any]:
        try:
            given = {name: _to_runtime(value) for name, value in feeds.items()}
            if keep_on_device:
                results = self._run_bound(given)
            else:
                results = self._session.run(self._outputs, given, self._quiet)
        except Exception as cause:
            shapes = [f"{k} {list(v.shape)}" for k, v in feeds.items() if isinstance(v, np.ndarray)]
            text = plain_message(cause)
            if re.search("Failed to allocate|bad_alloc", text):
                text += (
                    " Memory ran out: select fewer tensors, reduce them, or use a smaller batch."
                )
            raise ModelError(
                f"{self.name} failed on {listing(shapes) or 'its inputs'}: {text}"
            ) from cause
        return dict(zip(self._outputs, results, strict=True))

    def _run_bound(self, feeds: Mapping[str, Any]) -> list[DeviceArray]:
        binding, gpu = self._session.io_binding(), self._runtime.gpu
        for name, value in feeds.items():
            if isinstance(value, np.ndarray):
                binding.bind_cpu_input(name, value)
            else:
                binding.bind_ortvalue_input(name, value)
        for name in self._outputs:
            binding.bind_output(name, "cpu" if gpu is None else "cuda", gpu or 0)
        self._session.run_with_iobinding(binding, self._quiet)
        binding.synchronize_outputs()
        return [DeviceArray(value) for value in binding.get_outputs()]


@functools.cache
def _preload_cuda() -> None:
    """Find the CUDA libraries that pip installed, which are not on the loader's path."""
    import_runtime().preload_dlls()


def _to_runtime(value: Any) -> Any:
    if not isinstance(value, np.ndarray) or is_native(dtype := ir.DataType.from_numpy(value.dtype)):
        return value
    # The runtime reads the shape from the array, and only as many bytes as the packed type needs.
    bits = np.zeros(value.shape, f"u{value.itemsize}")
    packed = np.frombuffer(ir.Tensor(value).tobytes(), np.uint8)
    bits.reshape(-1).view(np.uint8)[: packed.size] = packed
    return import_runtime().OrtValue.ortvalue_from_numpy_with_onnx_type(bits, int(dtype))


def plain_message(error: Exception) -> str:
    """The runtime's message without its codes, source paths and C++ signatures."""
    text = " ".join(str(error).split())
    text = re.sub(r"\[ONNXRuntimeError\] : \d+ : \w+ : ", "", text)
    text = re.sub(r"\S+\.(?:cc|h|cpp):\d+ (?:.*?\) (?:const )?(?:\[with .*?\] )?|\w+ )?", "", text)
    text = re.sub(
        r"Non-zero status code returned while running (\S+) node\. Name:'(.*?)' Status Message:",
        r"in \1 node '\2':",
        text,
    )
    return text if len(text) < 600 else text[:600] + "…"


def oracle(runtime: Runtime) -> Oracle:
    """Asks the runtime for the output types of operators that only it knows."""

    def ask(model: onnx.ModelProto) -> dict[str, onnx.TypeProto]:
        options = session_options(runtime, optimise=False)
        options.intra_op_num_threads = 1
        try:
            session = import_runtime().InferenceSession(
                model.SerializeToString(), options, [CPU], enable_fallback=False
            )
        except Exception:
            # The types stay unknown. If the node is ever needed, opening the model says why.
            return {}
        return {arg.name: _type_proto(arg.type, arg.shape) for arg in session.get_outputs()}

    return ask


def _type_proto(text: str, shape: Sequence[int | str | None]) -> onnx.TypeProto:
    match = re.fullmatch(r"tensor\((\w+)\)", text)
    if match is None:
        return onnx.TypeProto()
    # The runtime shows an unknown rank and a scalar alike.
    return onnx.helper.make_tensor_type_proto(ir.DataType[match[1].upper()], shape or None)
