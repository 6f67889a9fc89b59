import json
import os
import signal
import subprocess
import time
from pathlib import Path

import pytest
import torch

from irvg_mm.errors import SIGNAL_EXIT_STATUS_OFFSET, TrainingStoppedError

JOB_TIMEOUT_SECONDS = 120


def load_rank_weights(work_dir, rank=0):
    return torch.load(work_dir / f'rank{rank}.pt')


def compute_max_difference(actual, expected):
    return max((actual[name] - expected[name]).abs().max().item() for name in actual)


def make_dataset_cfg(path, *transforms, **options):
    pipeline = [dict(type='ResizeLongSide', size=96), *transforms, dict(type='PackGroundingInputs')]
    dataset = dict(type='GroundingDataset', ann_file=str(path), pipeline=pipeline)
    return dict(dataset, _delete_=True, **options)


def test_two_ranks_match_one_rank_with_doubled_batch(
    start_job, write_config, checkpoint, records_path, tmp_path
):
    # Three global batches of 4 records, in which 3, 1 and 0 records have boxes.
    lines = [json.loads(line) for line in records_path.read_text().splitlines()]
    lines = [
        line if index in (0, 1, 2, 5) else line | {'boxes': []} for index, line in enumerate(lines)
    ]
    records_path.write_text('\n'.join(map(json.dumps, lines)))
    config = write_config(
        hooks=[dict(type='FreezeTowersHook', epochs=1)],
        load_from=str(checkpoint),
        optim_wrapper=dict(_delete_=True, optimizer=dict(type='SGD', lr=1e-3)),
        param_scheduler=None,
        **{
            'train_dataloader.dataset': make_dataset_cfg(records_path, dict(type='MaskReferences')),
            'train_dataloader.sampler.shuffle': False,
            'model.image_encoder.backbone.norm_eval': True,
            'model.decoder.mixture_weight': 0,
            'default_hooks.checkpoint': dict(by_epoch=False, max_keep_ckpts=-1),
        },
    )
    single_dir, distributed_dir = tmp_path / 'single_rank', tmp_path / 'two_ranks'
    double_batch = ['--cfg-options', 'train_dataloader.batch_size=4']
    assert start_job('train', config, '--work-dir', single_dir, *double_batch).wait() == [0]
    assert start_job('train', config, '--work-dir', distributed_dir, world_size=2).wait() == [0, 0]
    weights = load_rank_weights(distributed_dir)
    assert compute_max_difference(weights, load_rank_weights(single_dir)) < 1e-5
    assert compute_max_difference(weights, load_rank_weights(distributed_dir, 1)) == 0

    initial_weights, weights_before_unfreezing = (
        torch.load(path)['state_dict'] for path in (checkpoint, distributed_dir / 'iter_3.pth')
    )
    for name in ('image_encoder.projection', 'text_encoder.model.embeddings.LayerNorm'):
        name = f'network.{name}.weight'
        assert weights_before_unfreezing[name].equal(initial_weights[name])
        assert (weights[name] - initial_weights[name]).abs().max() > 1e-4

    for step in (2, 4):  # before and after unfreezing
        resumed_dir = tmp_path / f'from{step}'
        resume_arguments = ['--resume', distributed_dir / f'iter_{step}.pth']
        job = start_job('train', config, '--work-dir', resumed_dir, *resume_arguments, world_size=2)
        assert job.wait() == [0, 0]
        for rank in (0, 1):
            assert compute_max_difference(weights, load_rank_weights(resumed_dir, rank)) == 0


@pytest.mark.parametrize(('num_scenes', 'round_up'), [(5, False), (5, True), (1, False)])
def test_distributed_test_matches_single_process_metrics(
    start_job, write_config, checkpoint, tmp_path, num_scenes, round_up
):
    dataset = dict(num_scenes=num_scenes, targets=4, edited_and_swapped=3)
    config = write_config(test_dataloader=dict(dataset=dataset, sampler=dict(round_up=round_up)))
    results = []
    for world_size in (1, 2):
        work_dir = tmp_path / str(world_size)
        job = start_job('test', config, checkpoint, '--work-dir', work_dir, world_size=world_size)
        assert job.wait() == [0] * world_size
        # Ignore the fields that differ between runs: "time" and the checksum, "mark".
        results.append(json.loads((work_dir / 'metrics.json').read_text()) | dict(time=0, mark=0))
    assert results[0] == results[1] and results[0]['auroc'] is not None


def test_resume_restarts_epoch_when_world_size_changes(start_job, write_config, tmp_path):
    config = write_config()
    # Send SIGTERM on rank 0 at step 3.
    assert start_job('train', config, SIGTERM_AT='0:3').wait() == [TrainingStoppedError.exit_status]
    job = start_job('train', config, '--resume', world_size=2)
    assert job.wait() == [0, 0]
    assert 'world_size from 1 to 2; restarting epoch 2' in job.log_path.read_text()
    assert not list(tmp_path.glob('work/iter_*.pth'))
    assert {path.stem for path in tmp_path.glob('work/epoch_*.pth')} == {'epoch_1', 'epoch_2'}


def test_dist_scripts_save_on_signal_then_resume_and_evaluate(
    write_config, repository_root, find_free_port, tmp_path
):
    config, work_dir = write_config(), tmp_path / 'work'

    def start_script(name, *arguments, **env_vars):
        env_vars = {
            'PORT': find_free_port(),
            'PYTHONPATH': str(Path(__file__).parent),
            **env_vars,
        }
        return subprocess.Popen(
            [repository_root / 'tools' / name, *map(str, arguments)],
            cwd=tmp_path,
            env=os.environ | env_vars,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT if name == 'dist_train.sh' else None,
            text=True,
            process_group=0,
        )

    def stop_jobs(signal_number, *jobs):
        while not (work_dir / 'is_training').exists():
            assert all(job.poll() is None for job in jobs)
            time.sleep(0.05)
        for job in jobs:
            os.killpg(job.pid, signal_number)  # as a terminal does
        output = ''.join(job.communicate(timeout=JOB_TIMEOUT_SECONDS)[0] for job in jobs)
        assert 'saved step' in output and {job.returncode for job in jobs} == {
            SIGNAL_EXIT_STATUS_OFFSET + signal_number
        }
        (work_dir / 'is_training').unlink()
        return Path((work_dir / 'last_checkpoint').read_text())

    flags = ['--amp', '--auto-scale-lr', '--resume', '--cfg-options', 'train_cfg.max_epochs=999']
    first_checkpoint = stop_jobs(
        signal.SIGINT, start_script('dist_train.sh', config.name, 2, *flags)
    )
    node_env_vars = dict(NNODES='2', PORT=find_free_port(), MASTER_ADDR='127.0.0.1')
    nodes = [
        start_script('dist_train.sh', config, 1, *flags, **node_env_vars, NODE_RANK=rank)
        for rank in '01'
    ]
    second_checkpoint = stop_jobs(signal.SIGTERM, *nodes)
    log = ''.join(path.read_text() for path in work_dir.glob('*/*.log'))
    assert f'resumed from {first_checkpoint}' in log and second_checkpoint != first_checkpoint
    assert log.count('Scaling the original LR by 0.5') >= 2 and 'world_size from' not in log

    job = start_script('dist_test.sh', config, second_checkpoint, 2)
    assert (
        job.communicate(timeout=JOB_TIMEOUT_SECONDS)[0].count('r_mix') == 1 and job.returncode == 0
    )
