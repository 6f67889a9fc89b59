import signal
import time

import pytest
import torch

from irvg_mm.apis.train import train
from irvg_mm.errors import InputError, IrvgError, TrainingInterruptedError, TrainingStoppedError

SIGINT_EXIT_STATUS = TrainingInterruptedError.exit_status
SIGTERM_EXIT_STATUS = TrainingStoppedError.exit_status
# Options whose state a checkpoint must restore.
STATEFUL_OPTIONS = {
    'hooks': [dict(type='EMAHook', momentum=0.1)],
    'train_dataloader.dataset.num_scenes': 10,
    'train_dataloader.batch_size': 1,
    'train_dataloader.num_workers': 1,
    'train_dataloader.persistent_workers': True,
    'optim_wrapper.accumulative_counts': 3,
    'model.neck.dropout': 0.2,
}


def have_equal_weights(expected_path, actual_path):
    expected, actual = torch.load(expected_path), torch.load(actual_path)
    keys = ('state_dict', 'ema_state_dict')
    return all(
        expected[key][name].equal(actual[key][name]) for key in keys for name in expected[key]
    )


def wait_for_file(path, job):
    while not path.exists():
        assert job.processes[0].is_alive(), job.log_path.read_text()
        time.sleep(0.01)


@pytest.mark.parametrize('world_size', [1, 2])
def test_resume_after_signal_matches_uninterrupted_run(
    start_job, write_config, tmp_path, world_size
):
    config, last_rank = write_config(**STATEFUL_OPTIONS), world_size - 1
    assert not any(
        start_job(
            'train', config, '--work-dir', tmp_path / 'uninterrupted', world_size=world_size
        ).wait()
    )

    # Send SIGTERM on the last rank at step 0. All ranks stop at the end of the accumulation.
    job = start_job('train', config, world_size=world_size, SIGTERM_AT=f'{last_rank}:0')
    assert job.wait() == [SIGTERM_EXIT_STATUS] * world_size
    assert [path.name for path in tmp_path.glob('work/*.pth')] == ['iter_3.pth']
    # Send SIGINT on the last rank at step 3.
    job = start_job('train', config, '--resume', world_size=world_size, SIGINT_AT=f'{last_rank}:3')
    assert job.wait() == [SIGINT_EXIT_STATUS] * world_size
    assert 'Traceback' not in job.log_path.read_text()
    saved_step = 6 if world_size == 1 else 5  # With two ranks, an epoch ends after five steps.
    assert f'stopped on Ctrl-C, and saved step {saved_step}' in job.log_path.read_text()
    one_epoch = ['--cfg-options', 'train_cfg.max_epochs=1']
    assert not any(start_job('train', config, '--resume', *one_epoch, world_size=world_size).wait())
    job = start_job('train', config, '--resume', world_size=world_size)
    assert not any(job.wait())
    assert f'resumed from {tmp_path}/work/epoch_1.pth' in job.log_path.read_text()
    assert have_equal_weights(tmp_path / 'uninterrupted/epoch_2.pth', tmp_path / 'work/epoch_2.pth')
    assert not list(tmp_path.glob('work/iter_*'))


def test_resume_skips_completed_batches(
    start_job, write_config, make_tiny_config, tmp_path, monkeypatch
):
    # Send SIGTERM on rank 0 at step 4.
    assert start_job('train', write_config(), SIGTERM_AT='0:4').wait() == [SIGTERM_EXIT_STATUS]
    loaded_splits = []
    monkeypatch.setattr(
        'irvg_mm.datasets.generated.ShapesDataset._get_expression_indices',
        lambda self, key: loaded_splits.append(self.split) or [0],
    )
    train(
        make_tiny_config(
            tmp_path / 'work', resume='auto', val_cfg=None, val_dataloader=None, val_evaluator=None
        )
    )
    assert loaded_splits == ['train'] * 2  # the one batch that remained


def test_resume_survives_kill_at_each_save_step(start_job, write_config, tmp_path):
    hook_options = dict(every_minutes=0, max_keep_ckpts=1)
    config = write_config(**{'default_hooks.checkpoint': hook_options, 'train_cfg.max_epochs': 999})
    work_dir, steps = tmp_path / 'work', [0]
    # Each run is killed one event later than the previous one, to cover every step of a save.
    for event in range(1, 21):
        job = start_job('train', config, '--resume', SIGKILL_AT=str(event))
        assert job.wait() == [-signal.SIGKILL], job.log_path.read_text()
        assert ('resumed from' in job.log_path.read_text()) == (steps[-1] > 0)
        saved_steps = (torch.load(path)['meta']['iter'] for path in work_dir.glob('*.pth'))
        steps.append(max(saved_steps, default=0))
    assert steps == sorted(steps) and steps[-1] > 0
    # The pattern matches the temporary files of epoch_*, iter_*, last_checkpoint and best_*.
    assert len(list(work_dir.glob('.[eilb]*.tmp'))) <= 1 and not list(work_dir.glob('before_*'))


def test_full_disk_fails_on_every_rank_and_keeps_last_checkpoint(start_job, write_config, tmp_path):
    config = write_config(**{'default_hooks.checkpoint.max_keep_ckpts': 1})
    job = start_job('train', config, world_size=2, DISK_FULL_AT='3')
    assert job.wait() == [IrvgError.exit_status] * 2
    assert job.log_path.read_text().count('epoch_2.pth: cannot write: File too large') == 2
    assert torch.load((tmp_path / 'work/last_checkpoint').read_text())['meta']['epoch'] == 1
    assert not list(tmp_path.glob('work/.*.tmp'))


def test_resume_skips_truncated_checkpoint(make_tiny_config, tmp_path):
    train(make_tiny_config(tmp_path))
    contents = (tmp_path / 'epoch_2.pth').read_bytes()
    (tmp_path / 'epoch_2.pth').write_bytes(contents[: len(contents) // 2])
    assert train(make_tiny_config(tmp_path, resume='auto')).iter == 6
    assert torch.load(tmp_path / 'epoch_2.pth')['meta']['iter'] == 6


def test_work_directory_lock_rejects_second_run(start_job, write_config, tmp_path):
    config = write_config(**{'train_cfg.max_epochs': 999})
    wait_for_file(tmp_path / 'work/is_training', start_job('train', config))
    second_job = start_job('train', config)
    assert second_job.wait() == [InputError.exit_status]
    assert 'locked by another run' in second_job.log_path.read_text()


def test_tensorboard_receives_loss_and_metrics(make_tiny_config, tmp_path):
    event_accumulator = pytest.importorskip(
        'tensorboard.backend.event_processing.event_accumulator'
    )
    visualizer = dict(name='board', vis_backends=[dict(type='TensorboardVisBackend')])
    train(make_tiny_config(tmp_path, visualizer=visualizer))
    logged_events = event_accumulator.EventAccumulator(
        str(next(tmp_path.glob('*/vis_data')))
    ).Reload()
    assert {'loss', 'r_mix'} <= set(logged_events.Tags()['scalars'])
