"""A simulated accelerator that stores CPU tensors but enforces the rules of a GPU.

It rejects mixed-device operands and, like MPS, float64. Like CUDA, it divides by a scalar through
its reciprocal. It records every host-device synchronization. Importing this module patches PyTorch
irreversibly, so it needs a separate process.
"""

import traceback
from pathlib import Path

import torch
from torch.utils import backend_registration
from torch.utils._python_dispatch import TorchDispatchMode

DEVICE_NAME = 'simulated'
aten = torch.ops.aten
# These synchronize, because the host needs the result or its size.
SYNCHRONIZING_OPS = {
    aten._local_scalar_dense,
    aten.equal,
    aten.nonzero,
    aten.masked_select,
    aten._unique2,
}
INDEXING_OPS = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}

sync_points = []


class SimulatedBackend(backend_registration._DummyBackendModule):
    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]


class SimulatedTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, cpu_tensor):
        if cpu_tensor.dtype == torch.float64:
            raise TypeError('the device has no float64')
        layout = dict(strides=cpu_tensor.stride(), storage_offset=cpu_tensor.storage_offset())
        # A view of a weight is not an inference tensor, even in inference mode.
        with torch.inference_mode(cpu_tensor.is_inference()):
            tensor = cls._make_wrapper_subclass(
                cls, cpu_tensor.shape, **layout, dtype=cpu_tensor.dtype, device=f'{DEVICE_NAME}:0'
            )
        tensor.cpu_tensor = cpu_tensor
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        return dispatch_operator(operator, args, kwargs or {})

    def tolist(self):
        return self.cpu().tolist()

    def data_ptr(self):
        return self.cpu_tensor.data_ptr()

    def __repr__(self):
        return f'SimulatedTensor({self.cpu_tensor})'


class SimulationMode(TorchDispatchMode):
    """Intercepts factory operators too, which have no tensor argument to dispatch on."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        # Inference mode does not decompose operators such as `to` and `item`.
        if torch.is_inference_mode_enabled() and operator._can_decompose():
            with self:
                return operator.decompose(*args, **kwargs or {})
        return dispatch_operator(operator, args, kwargs or {})


def map_tensors(function, value):
    """Apply `function` to each tensor in `value`. PyTorch's pytrees would dominate the runtime."""
    if isinstance(value, torch.Tensor):
        return function(value)
    if isinstance(value, (list, tuple)):
        return type(value)([map_tensors(function, item) for item in value])
    if isinstance(value, dict):
        return {key: map_tensors(function, item) for key, item in value.items()}
    return value


def dispatch_operator(operator, args, kwargs):
    packet, target_device = operator.overloadpacket, kwargs.get('device')
    tensors = []
    map_tensors(tensors.append, (args, kwargs))
    device_tensors = {
        id(tensor.cpu_tensor): tensor for tensor in tensors if isinstance(tensor, SimulatedTensor)
    }
    is_output_on_device = (
        target_device.type == DEVICE_NAME if target_device else bool(device_tensors)
    )
    if not (device_tensors or is_output_on_device):
        return operator(*args, **kwargs)

    if packet is aten.copy_:
        is_output_on_device = isinstance(args[0], SimulatedTensor)
        record_copy(args[1], is_output_on_device, len(args) > 2 and args[2])
    elif packet is aten._to_copy:
        record_copy(args[0], is_output_on_device, kwargs.get('non_blocking'))
    elif packet in INDEXING_OPS and isinstance(args[0], SimulatedTensor):
        for index in (index for index in args[1] if index is not None):
            if index.dtype == torch.bool or not isinstance(index, SimulatedTensor):
                record_sync()
    elif any(not isinstance(tensor, SimulatedTensor) and tensor.dim() for tensor in tensors):
        raise RuntimeError(f'{operator} got a tensor that is on the host')
    elif packet in SYNCHRONIZING_OPS:
        record_sync()

    if operator in (aten.div.Tensor, aten.div_.Tensor) and isinstance(args[1], int | float):
        operator = aten.mul.Tensor if packet is aten.div else aten.mul_.Tensor
        args = args[0], 1 / args[1]
    args, kwargs = map_tensors(
        lambda tensor: tensor.cpu_tensor if isinstance(tensor, SimulatedTensor) else tensor,
        (args, kwargs),
    )
    result = operator(*args, **kwargs | ({'device': torch.device('cpu')} if target_device else {}))
    if not is_output_on_device:
        return result
    mutated = device_tensors if operator._schema.is_mutable else {}
    return map_tensors(
        lambda tensor: mutated[id(tensor)] if id(tensor) in mutated else SimulatedTensor(tensor),
        result,
    )


def record_copy(source, is_output_on_device, non_blocking):
    is_asynchronous = non_blocking and getattr(source, 'was_pinned', False)
    if isinstance(source, SimulatedTensor) != is_output_on_device and not is_asynchronous:
        record_sync('pageable copy' if non_blocking else 'sync')


def record_sync(reason='sync'):
    frames = traceback.walk_stack(None)
    for frame, line_number in frames:
        module = frame.f_globals['__name__']
        if module != __name__ and not module.startswith('torch'):
            return sync_points.append(
                f'{reason} in {Path(frame.f_code.co_filename).name}:{line_number}'
            )


def pin_memory(tensor):
    copy = tensor.clone()
    copy.was_pinned = True
    return copy


backend_registration._setup_privateuseone_for_python_backend(DEVICE_NAME, SimulatedBackend())
torch._C._set_only_lift_cpu_tensors(True)  # otherwise `torch.tensor` bypasses the simulation
torch.autograd.set_multithreading_enabled(False)
torch.Tensor.pin_memory = pin_memory
