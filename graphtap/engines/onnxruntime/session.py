"""ONNX Runtime sessions: the device that was asked for or an error, and errors in plain words."""

from __future__ import annotations

import contextlib
import functools
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import onnx_ir as ir

from graphtap.engines import Runtime
from graphtap.engines.onnxruntime import cuda, transpose_fusion
from graphtap.engines.onnxruntime.adapting import forms, openvino, openvino_forms, webgpu
from graphtap.engines.onnxruntime.adapting.blame import blamed
from graphtap.engines.onnxruntime.device_array import DeviceArray
from graphtap.engines.onnxruntime.failures import OUT_OF_MEMORY, Failures
from graphtap.engines.onnxruntime.library import (
    borrows_weights,
    import_runtime,
    plain_message,
    safe_output,
)
from graphtap.engines.onnxruntime.providers import (
    CPU,
    OPENVINO,
    WEBGPU,
    Provider,
    providers,
)
from graphtap.errors import GraphtapError, ModelError, listing
from graphtap.formats.onnx import writing
from graphtap.formats.onnx.weights import FileTensor, lending, tensor_holders
from graphtap.graph import facts, topology
from graphtap.graph.operators import is_quantised
from graphtap.graph.rewrites.expose import is_native
from graphtap.support.forks import never_free_in_children
from graphtap.support.memory import release, trim_heap
from graphtap.support.notes import Note, NoteKind

_SILENT = 4


def session_options(runtime: Runtime, optimise: bool) -> Any:
    """The runtime's options, with the threads and the custom operators that `runtime` gives."""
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


_Result = TypeVar("_Result")


@dataclass(frozen=True)
class _Opened:
    """The runtime's session, with what it was opened with."""

    session: Any
    outputs: list[str]
    # The nodes that were left to the CPU after the provider had failed on them.
    on_cpu: frozenset[str]
    interface: openvino.Interface


class Session:
    """An inference session. This is the one place that opens a model on a device.

    `name` is the name of the model, for errors. `configure` changes the runtime's session options.
    Nodes that WebGPU or OpenVINO fails on go to the CPU. That adds to `notes` and changes
    `assignment`, and it can happen in a run.
    """

    def __init__(
        self,
        model: ir.Model,
        runtime: Runtime,
        name: str,
        optimise: bool = True,
        configure: Callable[[Any], None] | None = None,
    ) -> None:
        self.name = name
        self._runtime, self._configure = runtime, configure
        self._providers = cuda.for_graph(providers(runtime), runtime, model.graph)
        cuda.prepare(self._providers, runtime)
        self._failures = Failures(name, runtime, self._providers)
        self.provider = self._providers[0]
        self.notes: list[str] = []
        wanted = self.provider.name
        self._output_names = list(map(topology.name_of, model.graph.outputs))
        # A bound sequence or map cannot be read back, and in old builds neither can strings.
        self._gives_arrays = all(
            facts.is_tensor(x) and x.dtype != ir.DataType.STRING for x in model.graph.outputs
        )
        self._optimise = optimise
        # Integer kernels are far slower on weights that are not packed.
        self._packs = not runtime.runs_briefly or wanted != CPU or is_quantised(model.graph)
        may_crash = optimise and transpose_fusion.crashing_transposes(model.graph)
        self._disabled_optimisers = [transpose_fusion.OPTIMISER] if may_crash else None
        # The model is kept only where it may be opened again.
        self._model = model if wanted in (WEBGPU, OPENVINO) else None
        self._quiet = import_runtime().RunOptions()
        self._quiet.log_severity_level = _SILENT
        # The shapes of the last empty feeds, which need no more nodes on the CPU.
        self._checked_shapes: dict[str, tuple[int, ...]] = {}
        on_cpu = self._on_empty_tensors({})
        try:
            self._opened = self._start(model, on_cpu)
        except ModelError as refusal:
            self._with_fallback(on_cpu, refusal, lambda _: None)

    def _on_empty_tensors(self, feeds: Mapping[str, Any]) -> frozenset[str]:
        model = self._model
        return frozenset() if model is None else forms.on_empty_tensors(model.graph, feeds)

    def _opened_for(self, feeds: Mapping[str, Any]) -> _Opened:
        """A session in which the CPU has the nodes that these feeds give empty tensors."""
        opened = self._opened
        empty = forms.empty_feeds(feeds)
        if self._model is None or not empty or empty == self._checked_shapes:
            return opened
        if names := self._on_empty_tensors(feeds) - opened.on_cpu:
            try:
                self._opened = self._start(self._model, opened.on_cpu | names)
            except ModelError as refusal:
                self._with_fallback(opened.on_cpu | names, refusal, lambda _: None)
            note = f"The CPU takes over {listing(sorted(names), 3)}, for their empty tensors."
            self.notes.append(Note(note, NoteKind.FALLBACK))
        self._checked_shapes = empty
        return self._opened

    def _with_fallback(
        self, on_cpu: frozenset[str], error: GraphtapError, use: Callable[[_Opened], _Result]
    ) -> _Result:
        """Leave to the CPU the nodes that each error names, until `use` of a session succeeds.

        Only that session is kept, so a bad input, which fails on the CPU too, changes nothing.
        """
        notes = []
        while self._model is not None and not OUT_OF_MEMORY.search(str(error)):
            cause = error.__cause__ or error
            text = _whole_message(cause)
            names = [name for name in self._blamed(cause) if name not in on_cpu]
            failed = f"{self.provider.name} failed on {listing(names, 3)}"
            if not names and self.provider.name == OPENVINO:
                names = [n for n in openvino_forms.uncommon(self._model.graph) if n not in on_cpu]
                failed = f"{OPENVINO} failed, perhaps on one of {listing(names, 3)}"
            if not names:
                break
            on_cpu |= {*names}
            note = f"{failed}, so the CPU takes over there. Its error ends: {text.strip()[-200:]}"
            notes.append(Note(note, NoteKind.FALLBACK))
            try:
                opened = self._start(self._model, on_cpu)
                result = use(opened)
            except ModelError as again:
                error = again
            else:
                self._opened = opened
                self.notes += notes
                return result
        raise error

    def _blamed(self, cause: BaseException) -> list[str]:
        return [] if self._model is None else blamed(self._model.graph, _whole_message(cause))

    def _start(self, model: ir.Model, on_cpu: frozenset[str]) -> _Opened:
        provider, wanted, optimise = self.provider, self.provider.name, self._optimise
        interface = openvino.Interface()
        if wanted == OPENVINO:
            model, interface = openvino.adapted(model, on_cpu, provider.device is not None)
        if wanted == WEBGPU:
            provider = webgpu.adapted(provider, model.graph, on_cpu)
        self._lent: dict[str, Any] = {}
        if writing.stored_bytes(model, external=False) > writing.INLINE_LIMIT:
            with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
                writing.write(model, Path(folder, "model.onnx"))
                session = self._open(provider, str(Path(folder, "model.onnx")), None, optimise)
        else:
            held = (tensor for tensor, *_ in tensor_holders(model.graph))
            base = next((str(t.base_dir) for t in held if isinstance(t, FileTensor)), None)
            # The runtime takes external weights from memory or from files, not from both.
            lends = base is None and wanted == CPU and borrows_weights()
            with contextlib.ExitStack() as stack:
                self._lent = stack.enter_context(lending(model.graph)) if lends else {}
                content = writing.to_proto(model).SerializeToString()
            session = self._open(provider, content, base, optimise)
            # The runtime keeps a copy of the weights here only to fall back on another provider.
            session._model_bytes = None  # noqa: SLF001
        # Old builds ignore `enable_fallback`, and would move to the CPU when a run fails.
        session.disable_fallback()
        never_free_in_children(session)
        for array in self._lent.values():
            release(array)
        trim_heap()
        # The runtime falls back to the CPU with no more than a line in its log.
        if wanted not in session.get_providers():
            raise self._failures.not_started()
        return _Opened(
            session, [output.name for output in session.get_outputs()], on_cpu, interface
        )

    def _open(self, first: Provider, model: bytes | str, folder: str | None, optimise: bool) -> Any:
        options = session_options(self._runtime, optimise)
        if self.provider.name != CPU:
            options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        if not self._packs:
            options.add_session_config_entry("session.disable_prepacking", "1")
        if self._configure is not None:
            self._configure(options)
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
            named = [(each.name, each.options) for each in [first, *self._providers[1:]]]
            if first.device is not None:
                # A plug-in does not start by its name.
                options.add_provider_for_devices([first.device], first.options)
                named = []
            return import_runtime().InferenceSession(
                model,
                options,
                named or None,
                enable_fallback=False,
                disabled_optimizers=self._disabled_optimisers,
            )
        except Exception as cause:
            if not optimise:
                raise self._failures.on_opening(cause) from cause
            # Some fusions fail on a graph that exposes what they would remove.
            session = self._open(first, model, folder, False)
            if self._runtime.fuses_quantised:
                note = f"A default session fails on {self.name}, so it ran without optimisations"
                self.notes.append(Note(f"{note}: {plain_message(cause)}", NoteKind.WARNING))
            return session

    def assignment(self) -> dict[str, str] | None:
        """The provider of each node, by the runtime's names. None before onnxruntime 1.24."""
        if not hasattr(self._opened.session, "get_provider_graph_assignment_info"):
            return None
        parts = self._opened.session.get_provider_graph_assignment_info()
        return {node.name: part.ep_name for part in parts for node in part.get_nodes()}

    def end_profiling(self) -> Path:
        """The file of the profile, for a session that was configured to record one."""
        return Path(self._opened.session.end_profiling())

    def run(
        self, feeds: Mapping[str, Any], keep_on_device: bool | set[str] = False
    ) -> dict[str, Any]:
        """The outputs by name. `keep_on_device` is for all of them, or names some."""
        kept = set(self._output_names) if keep_on_device is True else keep_on_device or set()
        opened, run = self._opened_for(feeds), functools.partial(self._run, feeds, kept)
        try:
            results = run(opened)
        except ModelError as failure:
            results = self._with_fallback(opened.on_cpu, failure, run)
        return dict(zip(self._output_names, results, strict=True))

    def run_into(self, feeds: Mapping[str, Any], buffers: Mapping[str, Any]) -> dict[str, Any]:
        """As `run` on the CPU, but with some outputs written into these arrays, if they fit."""
        if not buffers or not self._gives_arrays:
            return self.run(feeds)
        session = self._opened.session
        try:
            binding = session.io_binding()
            for name, value in feeds.items():
                binding.bind_cpu_input(name, value)
            for name in self._output_names:
                x = buffers.get(name)
                where = () if x is None else (x.dtype, x.shape, x.ctypes.data)
                binding.bind_output(name, "cpu", 0, *where)
            session.run_with_iobinding(binding, self._quiet)
        except Exception:
            # If the buffers are not the cause, this gives the error.
            return self.run(feeds)
        return {
            name: buffers[name] if name in buffers else safe_output(value.numpy(), feeds.get(name))
            for name, value in zip(self._output_names, binding.get_outputs(), strict=True)
        }

    def _run(self, feeds: Mapping[str, Any], kept: set[str], opened: _Opened) -> list[Any]:
        try:
            given = opened.interface.feeds(feeds)
            if kept or any(isinstance(value, DeviceArray) for value in given.values()):
                results = self._run_bound(given, kept, opened)
            else:
                given = {name: _to_runtime(value) for name, value in given.items()}
                results = opened.session.run(opened.outputs, given, self._quiet)
        except Exception as cause:
            raise self._failures.on_running(cause, feeds, bool(self._blamed(cause))) from cause
        results = list(map(safe_output, results, map(feeds.get, opened.outputs)))
        return opened.interface.results(results)

    def _run_bound(self, feeds: Mapping[str, Any], kept: set[str], opened: _Opened) -> list[Any]:
        session = opened.session
        binding, device = session.io_binding(), self._memory()
        for name, value in feeds.items():
            if isinstance(value, DeviceArray):
                value = value.runtime_value if value.device == device[0] else np.asarray(value)
            if kept and isinstance(value, np.ndarray) and name in opened.outputs:
                # An input that is also an output is returned in place, and may outlive its array.
                value = _copied_to_runtime(value)
            if isinstance(value := _to_runtime(value), np.ndarray):
                binding.bind_cpu_input(name, value)
            else:
                binding.bind_ortvalue_input(name, value)
        # A provider's form of the model may give its outputs other names.
        keeps_all = kept.issuperset(self._output_names)
        stay = [keeps_all or name in kept for name in opened.outputs]
        for name, stays in zip(opened.outputs, stay, strict=True):
            binding.bind_output(name, *(device if stays else ("cpu", 0)))
        session.run_with_iobinding(binding, self._quiet)
        binding.synchronize_outputs()
        if not kept:
            return list(binding.copy_outputs_to_cpu())
        arrays = [DeviceArray(value, (self, session)) for value in binding.get_outputs()]
        return [x if stays else np.asarray(x) for x, stays in zip(arrays, stay, strict=True)]

    @property
    def has_own_memory(self) -> bool:
        """Whether the session's tensors lie elsewhere than NumPy's."""
        return self._memory()[0] != "cpu"

    def _memory(self) -> tuple[str, int]:
        """The type and number of the device that holds the session's tensors."""
        if self.provider.name == WEBGPU:
            return "webgpu", 0
        on_cuda = cuda.is_among(self._providers)
        return ("cuda", self._runtime.gpu or 0) if on_cuda else ("cpu", 0)


def _whole_message(error: BaseException) -> str:
    """The runtime's message in plain words and uncut: OpenVINO names the node near the end."""
    return " ".join(plain_message(Exception(line)) for line in str(error).splitlines())


def _copied_to_runtime(array: Any) -> Any:
    """A copy of an array, in memory that the runtime owns."""
    own = import_runtime().OrtValue.ortvalue_from_shape_and_type(array.shape, array.dtype)
    own.update_inplace(np.asarray(array, order="C"))
    return own


def _to_runtime(value: Any) -> Any:
    if not isinstance(value, np.ndarray) or value.dtype.isbuiltin == 1:
        return value
    if is_native(dtype := ir.DataType.from_numpy(value.dtype)):
        return value
    # The runtime reads the shape from the array, and only as many bytes as the packed type needs.
    bits = np.zeros(value.shape, f"u{value.itemsize}")
    packed = np.frombuffer(ir.Tensor(value).tobytes(), np.uint8)
    bits.reshape(-1).view(np.uint8)[: packed.size] = packed
    return import_runtime().OrtValue.ortvalue_from_numpy_with_onnx_type(bits, int(dtype))
