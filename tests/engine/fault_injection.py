"""Fault injection, imported by the jobs that the engine tests start."""

import os
import resource
import signal
import subprocess
import sys
from itertools import count
from pathlib import Path

import torch
from mmdet.registry import HOOKS
from mmengine.config import Config
from mmengine.hooks import Hook

from irvg_mm.cli.main import main
from irvg_mm.engine.distributed import get_unwrapped_model
from irvg_mm.utils import fileio

Config.pretty_text = property(lambda _: '')  # formatting takes longer than these runs do

MAX_FILE_BYTES = 500_000  # enough for the log, but not for a checkpoint
STDERR_DESCRIPTOR = 2


@HOOKS.register_module()
class FaultInjectionHook(Hook):
    """Injects the faults that environment variables specify, and saves each rank's weights.

    `SIGTERM_AT` and `SIGINT_AT` are `<rank>:<step>`. `DISK_FULL_AT` is a step.
    """

    def before_train_iter(self, runner, batch_idx, data_batch=None):
        Path(runner.work_dir, 'is_training').touch()
        if os.environ.get('SIGTERM_AT') == f'{runner.rank}:{runner.iter}':
            # Like a job scheduler: from another process, and to the loader workers too.
            subprocess.run(['bash', '-c', 'kill -TERM 0'])
        if os.environ.get('SIGINT_AT') == f'{runner.rank}:{runner.iter}':
            subprocess.run(['bash', '-c', 'kill -INT 0'])
        if os.environ.get('DISK_FULL_AT') == str(runner.iter):
            resource.setrlimit(resource.RLIMIT_FSIZE, (MAX_FILE_BYTES, MAX_FILE_BYTES))

    def after_train(self, runner):
        weights = dict(get_unwrapped_model(runner).named_parameters())
        torch.save(weights, Path(runner.work_dir, f'rank{runner.rank}.pt'))


def kill_at_disk_event(event_number):
    """Kill the job just before its `event_number`-th sync, rename or unlink."""
    event_counter = count(1)

    def wrap_with_kill(function):
        def kill_or_call(*args, **kwargs):
            if next(event_counter) == event_number:
                os.killpg(0, signal.SIGKILL)
            return function(*args, **kwargs)

        return kill_or_call

    fileio._fsync = wrap_with_kill(fileio._fsync)
    Path.replace, Path.unlink = wrap_with_kill(Path.replace), wrap_with_kill(Path.unlink)


def run_job(arguments, environment, log_path):
    os.setpgrp()
    os.environ.update(environment)
    os.dup2(os.open(log_path, os.O_WRONLY | os.O_CREAT | os.O_APPEND), STDERR_DESCRIPTOR)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # even if the tests ignore it
    if 'SIGKILL_AT' in environment:
        kill_at_disk_event(int(environment['SIGKILL_AT']))
    torch.set_num_threads(1)
    sys.exit(main(arguments))
