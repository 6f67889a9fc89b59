"""Device transfer, mixed precision, and process-wide kernel and allocator settings."""

import ctypes
import os
import platform
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.backends import cuda

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # mallopt parameters, from malloc.h

_cudnn_lock = threading.Lock()
_cudnn_reference_count = 0
_cudnn_was_enabled = True


def copy_to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy `tensor` asynchronously. A copy from pageable memory could synchronize the device."""
    if not tensor.is_cpu or device.type in ('cpu', 'mps'):  # both use host memory
        return tensor.to(device)
    return tensor.pin_memory().to(device, non_blocking=True)


def get_amp_dtype(device_type: str) -> torch.dtype:
    """Return the autocast dtype: bfloat16, or float16 on a GPU without native bfloat16."""
    if device_type == 'cuda' and not torch.cuda.is_bf16_supported(including_emulation=False):
        return torch.float16
    return torch.bfloat16


@contextmanager
def disable_cudnn_attention() -> Iterator[None]:
    """Disable the cuDNN attention backend, which builds a new plan for each input shape.

    The flag is process-wide, so it also applies to transformers' attention, and it is restored
    when the last thread exits. Compiled code keeps the backend that it was traced with.
    """
    global _cudnn_reference_count, _cudnn_was_enabled
    with _cudnn_lock:
        if not _cudnn_reference_count:
            _cudnn_was_enabled = cuda.cudnn_sdp_enabled()
            # If the math fallback is disabled, the caller has selected backends explicitly.
            cuda.enable_cudnn_sdp(_cudnn_was_enabled and not cuda.math_sdp_enabled())
        _cudnn_reference_count += 1
    try:
        yield
    finally:
        with _cudnn_lock:
            _cudnn_reference_count -= 1
            if not _cudnn_reference_count:
                cuda.enable_cudnn_sdp(_cudnn_was_enabled)


def disable_malloc_trim() -> None:
    """Stop glibc from returning freed memory to the system, which causes page faults each step.

    The process then stays at its peak size. Allocator settings in the environment take precedence.
    """
    has_settings = any(name.startswith('MALLOC_') and name.endswith('_') for name in os.environ)
    if has_settings or 'glibc.malloc' in os.getenv('GLIBC_TUNABLES', ''):
        return
    if platform.libc_ver()[0] == 'glibc':
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 0)  # freeing an mmap block would also return it
        mallopt(_M_TRIM_THRESHOLD, -1)
