"""The Slurm scripts, run against stubs that print their arguments."""

import os
import subprocess

import pytest


@pytest.fixture
def run_script(repository_root, tmp_path):
    for name, last_command in [('srun', 'eval "${SRUN_EXIT_COMMAND:-}"'), ('scontrol', '')]:
        (tmp_path / name).write_text(f'#!/bin/bash\nprintf "%s\\n" {name} "$@"\n{last_command}\n')
        (tmp_path / name).chmod(0o755)

    def run_with_stubs(script, *arguments, **env_vars):
        env_vars |= {'PATH': f'{tmp_path}:{os.environ["PATH"]}', 'PYTHON': 'python'}
        command = [repository_root / 'tools' / script, *arguments]
        result = subprocess.run(command, cwd=tmp_path, env=env_vars, capture_output=True, text=True)
        return result.returncode, result.stdout.splitlines()

    return run_with_stubs


def test_slurm_train_accepts_mmdetection_arguments_and_variables(run_script, repository_root):
    env_vars = {'GPUS': '16', 'GPUS_PER_NODE': '4', 'CPUS_PER_TASK': '3', 'SRUN_ARGS': '-q high'}
    _, output = run_script(
        'slurm_train.sh', 'big', 'job', 'my config.py', 'out', '--amp', **env_vars
    )
    assert output == [
        *('srun', '--partition=big', '--job-name=job', '--gres=gpu:4', '--ntasks=16'),
        *('--ntasks-per-node=4', '--cpus-per-task=3', '--kill-on-bad-exit=1', '-q', 'high'),
        *('python', '-u', str(repository_root / 'tools/train.py'), '--launcher', 'slurm'),
        *('my config.py', '--work-dir', 'out', '--amp'),
    ]


def test_slurm_test_requests_only_needed_gpus(run_script, repository_root):
    _, output = run_script('slurm_test.sh', 'big', 'job', 'config.py', 'model.pth', GPUS='2')
    assert '--gres=gpu:2' in output and str(repository_root / 'tools/test.py') in output
    assert output[-2:] == ['config.py', 'model.pth']


def test_slurm_train_rejects_flag_as_work_dir(run_script):
    assert run_script('slurm_train.sh', 'big', 'job', 'config.py', '--amp') == (2, [])


@pytest.mark.parametrize(
    ('exit_command', 'status', 'is_requeued'),
    [
        ('exit 0', 0, False),
        ('exit 1', 1, False),
        ('exit 143', 143, True),
        ('kill -TERM $PPID; exit 143', 143, False),  # scancel signals the batch shell too
    ],
)
def test_sbatch_requeues_only_after_time_limit_signal(
    run_script, exit_command, status, is_requeued
):
    job_variables = {
        'SLURM_JOB_ID': '7',
        'SLURM_CPUS_PER_TASK': '5',
        'SRUN_EXIT_COMMAND': exit_command,
    }
    actual_status, output = run_script('train.sbatch', 'config.py', **job_variables)
    assert actual_status == status and '--resume' in output
    assert (output[-3:] == ['scontrol', 'requeue', '7']) == is_requeued
