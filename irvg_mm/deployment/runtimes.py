"""Inference sessions for ONNX Runtime and OpenVINO, and the choice between them."""

from __future__ import annotations

import io
import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, override

import numpy as np
import torch
from torch import Tensor

from irvg_mm.errors import InputError, IrvgError

if TYPE_CHECKING:
    import onnx
    import openvino
    from google.protobuf.message import Message

_CUDA_PROVIDER = 'CUDAExecutionProvider'
_LOG_SEVERITY_FATAL = 4
_MAX_NAME_CHARS = 80
_MAX_REASON_CHARS = 300


class SessionRunError(IrvgError):
    """A runtime failed to run the graph at `path`. `reason` is the message without the path."""

    def __init__(self, path: Path, reason: str) -> None:
        super().__init__(f'{path}: {reason}')
        self.reason = reason


class Session(ABC):
    """A thread-safe inference session for one ONNX graph.

    It computes in fp32, with PyTorch's thread count at the time of construction.

    Args:
        contents: The serialized ONNX model, which may be untrusted.
        path: The file that `contents` was read from, for error messages.
        gpu_index: The index of a CUDA device, or None for the CPU.
    """

    display_name: ClassVar[str]
    pip_extra: ClassVar[str]  # the extra of irvg_mm that installs the runtime

    def __init__(self, contents: bytes, path: Path, gpu_index: int | None) -> None:
        self.path = path
        self.output_names = [value.name for value in _parse_untrusted_graph(contents, path).output]
        try:
            self._load_graph(contents, gpu_index)
        except IrvgError:
            raise
        except Exception as error:  # The runtimes' exceptions have no other common base class.
            raise InputError(f'{path}: {self._format_error("load", error)}') from error

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        """Run the graph on CPU tensors. Inputs and outputs are in the graph's order."""
        arrays = [tensor.contiguous().numpy() for tensor in inputs]
        try:
            return [torch.from_numpy(output) for output in self._run_graph(arrays)]
        except Exception as error:
            raise SessionRunError(self.path, self._format_error('run', error)) from error

    def _format_error(self, action: str, error: Exception) -> str:
        # OpenVINO prefixes its messages with C++ source locations.
        lines = [line for line in str(error).splitlines() if not line.startswith('Exception from')]
        reason = ' '.join(lines).strip()[:_MAX_REASON_CHARS]
        return f'{self.display_name} cannot {action} the graph: {reason}'

    @abstractmethod
    def _load_graph(self, contents: bytes, gpu_index: int | None) -> None:
        """Load `contents` without format autodetection.

        `_parse_untrusted_graph` validates `contents` only as ONNX.
        """

    @abstractmethod
    def _run_graph(self, inputs: list[np.ndarray]) -> list[np.ndarray]:
        """Return the outputs in buffers that later calls do not reuse."""


class OnnxRuntimeSession(Session):
    """Runs a graph in ONNX Runtime, on the CPU or a CUDA device."""

    display_name = 'ONNX Runtime'
    pip_extra = 'onnx'

    @override
    def _load_graph(self, contents: bytes, gpu_index: int | None) -> None:
        import onnxruntime

        uses_cuda = gpu_index is not None
        if uses_cuda and _CUDA_PROVIDER not in onnxruntime.get_available_providers():
            raise InputError(
                f"cannot use device 'cuda:{gpu_index}': ONNX Runtime has no CUDA provider; "
                'install onnxruntime-gpu instead of onnxruntime'
            )
        cuda_provider = _CUDA_PROVIDER, {'device_id': gpu_index, 'use_tf32': 0}
        providers = [cuda_provider if uses_cuda else 'CPUExecutionProvider']
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        options.log_severity_level = _LOG_SEVERITY_FATAL  # Errors are also raised as exceptions.
        # Each session has its own thread pool, whose idle threads would busy-wait while another
        # session runs.
        options.add_session_config_entry('session.force_spinning_stop', '1')
        options.add_session_config_entry('session.load_model_format', 'ONNX')
        self._session = onnxruntime.InferenceSession(
            contents, options, providers, enable_fallback=False, read_config_from_model=False
        )
        if uses_cuda and _CUDA_PROVIDER not in self._session.get_providers():
            raise InputError(f'{self.path}: {_CUDA_PROVIDER} failed to start; check CUDA libraries')
        self._input_names = [value.name for value in self._session.get_inputs()]

    @override
    def _run_graph(self, inputs: list[np.ndarray]) -> list[np.ndarray]:
        return self._session.run(None, dict(zip(self._input_names, inputs, strict=True)))


class OpenVinoSession(Session):
    """Runs a graph in OpenVINO, on the CPU."""

    display_name = 'OpenVINO'
    pip_extra = 'openvino'

    @override
    def _load_graph(self, contents: bytes, gpu_index: int | None) -> None:
        import openvino

        frontend = openvino.frontend.FrontEndManager().load_by_framework('onnx')
        model = frontend.convert(frontend.load(io.BytesIO(contents)))
        properties = {
            'INFERENCE_PRECISION_HINT': 'f32',  # The default is bf16 or fp16 where supported.
            'INFERENCE_NUM_THREADS': torch.get_num_threads(),
            'ENABLE_CPU_PINNING': False,  # All processes would be pinned to the same cores.
        }
        # Shapes stay dynamic: compiling per shape is no faster, and duplicates the weights.
        self._compiled_model = _get_openvino_core().compile_model(model, 'CPU', properties)
        self._request = self._compiled_model.create_infer_request()
        self._lock = threading.Lock()

    @override
    def _run_graph(self, inputs: list[np.ndarray]) -> list[np.ndarray]:
        with self._lock:
            return list(self._request.infer(inputs, share_inputs=True).to_tuple())


# The keys are package names.
RUNTIMES: dict[str, type[Session]] = {
    'onnxruntime': OnnxRuntimeSession,
    'openvino': OpenVinoSession,
}


def require_packages(*packages: str, extra: str = 'onnx') -> None:
    """Raise `InputError`, naming the pip `extra`, unless onnx and `packages` are installed.

    Call this before importing a runtime: it also disables their telemetry.
    """
    for package in ('onnx', *packages):
        if find_spec(package) is None:
            raise InputError(f'ONNX exports require {package}: pip install ".[{extra}]"')
    os.environ.setdefault('ORT_DISABLE_TELEMETRY', '1')
    os.environ.setdefault('OPENVINO_TELEMETRY_OPTOUT', '1')


def list_installed_runtimes() -> list[str]:
    """Return the keys of `RUNTIMES` whose packages are installed."""
    return [name for name in RUNTIMES if find_spec(name)]


def select_runtime(runtime: str | None, device: str | None = None) -> tuple[str, int | None]:
    """Validate `runtime` and `device`, and return the runtime's name and the GPU index or None.

    The default device is the CPU, where the default runtime is OpenVINO if it is installed.
    """
    device_type, separator, gpu_index = str(device or 'cpu').partition(':')
    if device_type not in ('cpu', 'cuda') or (separator and not gpu_index.isdecimal()):
        raise InputError(
            f'cannot use device {device!r}: an exported ONNX model runs on cpu or cuda:N'
        )
    if runtime is None:
        runtime = 'openvino' if device_type == 'cpu' and find_spec('openvino') else 'onnxruntime'
    if runtime not in list(RUNTIMES):
        raise InputError(f'runtime must be {" or ".join(RUNTIMES)}, got {runtime!r}')
    if runtime == 'openvino' and device_type != 'cpu':
        raise InputError(f'cannot use device {device!r}: openvino runs on cpu only')
    require_packages(runtime, extra=RUNTIMES[runtime].pip_extra)
    return runtime, None if device_type == 'cpu' else int(gpu_index or 0)


def walk_protobuf(message: Message) -> Iterator[Message]:
    """Yield `message` and, recursively, every message nested in it."""
    yield message
    # ListFields() would copy the bytes of every tensor.
    for field in message.DESCRIPTOR.fields:
        if field.message_type is None:
            continue
        value = getattr(message, field.name)
        if not hasattr(value, 'DESCRIPTOR'):  # a repeated field
            for item in value:
                yield from walk_protobuf(item)
        elif message.HasField(field.name):
            yield from walk_protobuf(value)


def _parse_untrusted_graph(contents: bytes, path: Path) -> onnx.GraphProto:
    """Reject external data and custom operators, which can read any file or load native code."""
    import onnx

    try:
        model = onnx.ModelProto.FromString(contents)
    except Exception as error:  # The exception type depends on the protobuf implementation.
        raise InputError(f'{path}: not an ONNX file') from error
    for proto in walk_protobuf(model):
        if isinstance(proto, onnx.TensorProto) and (proto.data_location or proto.external_data):
            raise InputError(f'{path}: tensors with external data are not allowed')
        if isinstance(proto, onnx.NodeProto) and proto.domain not in ('', 'ai.onnx'):
            name = repr(f'{proto.domain}.{proto.op_type}')[:_MAX_NAME_CHARS]
            raise InputError(f'{path}: the non-standard operator {name} is not allowed')
    return model.graph


@cache
def _get_openvino_core() -> openvino.Core:
    """Return the process-wide core.

    Each core installs an alternate signal stack. Destroying two cores in creation order leaves a
    freed stack installed, and the next signal, such as SIGINT, then crashes the process.
    """
    import openvino

    return openvino.Core()
