import os
import random
import signal
import socket
from contextlib import suppress
from pathlib import Path

import pytest

TEST_DIRECTORY = str(Path(__file__).parent)
# Below the ephemeral range, whose ports may be taken while a job is still importing.
PORT_RANGE = range(15000, 29000)
MAX_PORT_ATTEMPTS = 100
JOB_TIMEOUT_SECONDS = 120


@pytest.fixture(scope='session')
def find_free_port():
    def find_port():
        for port in random.SystemRandom().sample(PORT_RANGE, MAX_PORT_ATTEMPTS):
            with socket.socket() as probe, suppress(OSError):
                probe.bind(('127.0.0.1', port))
                return str(port)
        pytest.fail('no free port')

    return find_port


class Job:
    def __init__(self, processes, log_path):
        self.processes, self.log_path = processes, log_path

    def wait(self):
        """Return the exit status of each rank."""
        for process in self.processes:
            process.join(JOB_TIMEOUT_SECONDS)
        return [process.exitcode for process in self.processes]

    def kill(self):
        for process in self.processes:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        self.wait()


@pytest.fixture
def start_job(forkserver_context, find_free_port, tmp_path):
    """A function that starts `irvg` on `world_size` processes, forked to skip the imports."""
    jobs = []

    def start_processes(*arguments, world_size=1, **environment):
        arguments = [*map(str, arguments), *['--launcher', 'pytorch'] * (world_size > 1)]
        group_environment = dict(
            WORLD_SIZE=str(world_size), MASTER_ADDR='127.0.0.1', MASTER_PORT=find_free_port()
        )
        log_path = tmp_path / f'job{len(jobs)}.log'
        code = f'import sys; sys.path.append({TEST_DIRECTORY!r}); '
        code += 'from fault_injection import run_job; run_job(*job_args)'
        processes = []
        for rank in map(str, range(world_size)):
            rank_environment = dict(environment, **group_environment, RANK=rank, LOCAL_RANK=rank)
            namespace = {'job_args': (arguments, rank_environment, str(log_path))}
            processes.append(forkserver_context.Process(target=exec, args=(code, namespace)))
            processes[-1].start()
        jobs.append(Job(processes, log_path))
        return jobs[-1]

    yield start_processes
    for job in jobs:
        if any(process.is_alive() for process in job.processes):
            job.kill()


@pytest.fixture
def write_config(make_tiny_config, tmp_path):
    """A function that writes the tiny config with `FaultInjectionHook` and returns its path."""

    def write_file(hooks=(), **overrides):
        config = make_tiny_config(tmp_path / 'work', **overrides, log_level='INFO')
        config.custom_hooks = [dict(type='FaultInjectionHook'), *hooks]
        config.custom_imports.imports.append('fault_injection')
        (tmp_path / 'config.py').write_text(
            ''.join(f'{key} = {value!r}\n' for key, value in config.to_dict().items())
        )
        return tmp_path / 'config.py'

    return write_file
