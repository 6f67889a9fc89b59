"""Process group setup, including on machines without CUDA, and collective operations."""

import atexit
import os
import subprocess
import threading
import time
import warnings
from collections.abc import Callable
from datetime import timedelta
from functools import cache
from typing import Any, cast

import torch
from mmengine.dist import broadcast_object_list, get_world_size, is_distributed, is_main_process
from mmengine.model import is_model_wrapper
from mmengine.runner import Runner
from torch import distributed

from irvg_mm.errors import InputError, IrvgError
from irvg_mm.models import IRVG

# The environment variables for the rank, the world size and the local rank.
_LAUNCHER_VARIABLES = {
    'pytorch': ('RANK', 'WORLD_SIZE', 'LOCAL_RANK'),
    'slurm': ('SLURM_PROCID', 'SLURM_NTASKS', 'SLURM_LOCALID'),
    'mpi': ('OMPI_COMM_WORLD_RANK', 'OMPI_COMM_WORLD_SIZE', 'OMPI_COMM_WORLD_LOCAL_RANK'),
}
# MMEngine's arguments cause the first two; equivalent strides of 1x1 kernels cause the third.
_IGNORED_WARNINGS = ('Setting MKL_NUM_THREADS', '`broadcast_buffers` is', 'Grad strides do not')
_DEFAULT_PORT = 29500
_DEFAULT_TIMEOUT_SECONDS = 1800
_LAUNCHER_POLL_SECONDS = 0.5


def get_unwrapped_model(runner: Runner) -> IRVG:
    """Return the model of `runner` without its `DistributedDataParallel` wrapper."""
    return runner.model.module if is_model_wrapper(runner.model) else runner.model


def prepare_process_group(launcher: str, dist_cfg: dict[str, Any]) -> None:
    """Validate the environment of `launcher` and, without CUDA, initialize gloo from `dist_cfg`.

    With CUDA, MMEngine initializes NCCL afterwards.
    """
    if is_distributed():
        return
    variable_names = _LAUNCHER_VARIABLES[launcher]
    if missing_names := [name for name in variable_names if name not in os.environ]:
        raise InputError(
            f'--launcher {launcher} needs {missing_names[0]}; use the scripts in tools/'
        )
    rank, world_size, local_rank = (int(os.environ[name]) for name in variable_names)
    for message in _IGNORED_WARNINGS:
        warnings.filterwarnings('ignore', message=message)
    if 'TORCHELASTIC_RUN_ID' in os.environ:
        threading.Thread(target=_exit_with_launcher, args=(os.getppid(),), daemon=True).start()
    if torch.cuda.is_available():
        if local_rank >= (gpu_count := torch.cuda.device_count()):
            raise InputError(f'there are more processes on this machine than its {gpu_count} GPUs')
        return
    port = dist_cfg.get('port') or os.environ.get('MASTER_PORT', _DEFAULT_PORT)
    os.environ.update(LOCAL_RANK=str(local_rank), MASTER_PORT=str(port))
    if launcher == 'slurm' and 'MASTER_ADDR' not in os.environ:
        command = ['scontrol', 'show', 'hostnames', os.environ['SLURM_NODELIST']]
        os.environ['MASTER_ADDR'] = subprocess.check_output(command, text=True).split()[0]
    timeout = timedelta(seconds=dist_cfg.get('timeout', _DEFAULT_TIMEOUT_SECONDS))
    distributed.init_process_group('gloo', rank=rank, world_size=world_size, timeout=timeout)
    # Only for gloo: with NCCL, a failed rank would block here until the other ranks exit.
    atexit.register(lambda: distributed.destroy_process_group() if is_distributed() else None)


def run_on_main_rank[Result](function: Callable[[], Result]) -> Result:
    """Call `function` on rank 0, and return its result or raise its error on every rank."""
    result_and_error: list[Any] = [None, None]
    if is_main_process():
        try:
            result_and_error[0] = function()
        except (IrvgError, OSError) as caught_error:
            result_and_error[1] = caught_error
    broadcast_object_list(result_and_error)
    result, error = result_and_error
    if error is not None:
        raise error
    return result


def all_reduce_max(*values: int) -> list[int]:
    """Return the maximum of each of `values` over all ranks, without synchronizing a GPU."""
    if get_world_size() == 1:
        return list(values)
    tensor = torch.tensor(values, dtype=torch.int32, device='cpu')
    cpu_group = _get_cpu_group(distributed.group.WORLD)
    distributed.all_reduce(tensor, distributed.ReduceOp.MAX, cpu_group)
    return tensor.tolist()


@cache
def _get_cpu_group(world_group: distributed.ProcessGroup | None) -> distributed.ProcessGroup | None:
    if distributed.get_backend(world_group) == 'gloo':
        return world_group
    return cast(distributed.ProcessGroup, distributed.new_group(backend='gloo'))


def _exit_with_launcher(launcher_pid: int) -> None:
    # torchrun starts each rank in a new session, so a rank would outlive a killed launcher.
    while os.getppid() == launcher_pid:
        time.sleep(_LAUNCHER_POLL_SECONDS)
    os._exit(1)
