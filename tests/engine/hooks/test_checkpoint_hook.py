import json
import shutil
from pathlib import Path

import pytest
import torch

from irvg_mm.apis.train import evaluate, train
from irvg_mm.engine.hooks.checkpoint_hook import SafeCheckpointHook

OTHER_VALIDATION = {'val_dataloader.dataset.split': 'other'}
EMA_OPTIONS = {
    'custom_hooks': [dict(type='EMAHook', momentum=0.1)],
    'val_evaluator.calibrate': True,
}


def load_best_meta(work_dir):
    (path,) = work_dir.glob('best_*.pth')
    return path, torch.load(path)['meta']


def assert_best_metrics_reproduce(config):
    """Check that the best checkpoint reproduces its stored metrics on the validation data."""
    path, meta = load_best_meta(Path(config.work_dir))
    config.update(test_dataloader=config.val_dataloader, work_dir=f'{config.work_dir}/test')
    metrics = dict(meta['validation']['metrics'])
    assert metrics.pop('threshold') == meta['spec']['model']['presence_threshold']
    assert evaluate(config, path) == pytest.approx(metrics)
    assert meta['best'] == {'r_mix': metrics['r_mix']}


def test_best_checkpoint_is_reevaluated_after_crash_without_affecting_training(
    make_tiny_config, tmp_path, capfd, monkeypatch
):
    work_dir = tmp_path / 'work'
    resume_options = {'resume': 'auto', 'train_cfg.max_epochs': 3, **EMA_OPTIONS}
    train(make_tiny_config(work_dir, **EMA_OPTIONS))
    path, old_meta = load_best_meta(work_dir)
    reference_runner = train(
        make_tiny_config(shutil.copytree(work_dir, tmp_path / 'same'), **resume_options)
    )
    assert 'changed' not in capfd.readouterr().err

    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(SafeCheckpointHook, '_rewrite_best', lambda *_: 1 / 0)
        train(make_tiny_config(work_dir, **resume_options, **OTHER_VALIDATION))
    assert 'the validation data has changed since' in capfd.readouterr().err
    # With no validation due, nothing can replace the best.
    resumed_runner = train(
        make_tiny_config(
            work_dir, **resume_options, **OTHER_VALIDATION, **{'train_cfg.val_begin': 9}
        )
    )
    assert f'reevaluated {path.name}' in capfd.readouterr().err
    assert load_best_meta(work_dir)[0] == path
    assert load_best_meta(work_dir)[1]['validation'] != old_meta['validation']
    assert_best_metrics_reproduce(make_tiny_config(work_dir, **OTHER_VALIDATION))
    weights = resumed_runner.model.state_dict()
    assert all(
        weights[name].equal(tensor) for name, tensor in reference_runner.model.state_dict().items()
    )


def test_best_checkpoint_is_reevaluated_in_finished_run(make_tiny_config, checkpoint, tmp_path):
    work_dir = shutil.copytree(checkpoint.parent, tmp_path / 'work')
    path, _ = load_best_meta(work_dir)
    state = torch.load(path)
    state['meta']['best']['r_mix'] = state['meta']['validation']['metrics']['r_mix'] = 101  # > 100%
    torch.save(state, path)
    train(
        make_tiny_config(
            work_dir, resume='auto', **OTHER_VALIDATION, **{'val_evaluator.calibrate': True}
        )
    )
    assert_best_metrics_reproduce(make_tiny_config(work_dir, **OTHER_VALIDATION))


def test_best_checkpoint_is_reevaluated_on_two_ranks(
    start_job, write_config, make_tiny_config, tmp_path
):
    config = write_config(hooks=EMA_OPTIONS['custom_hooks'], **{'val_evaluator.calibrate': True})
    assert start_job('train', config).wait() == [0]
    changes = ['val_dataloader.dataset.split=other', 'train_cfg.val_begin=9']
    job = start_job('train', config, '--resume', '--cfg-options', *changes, world_size=2)
    assert job.wait() == [0, 0]
    assert_best_metrics_reproduce(make_tiny_config(tmp_path / 'work', **OTHER_VALIDATION))


def test_resume_restarts_epoch_when_training_records_change(make_tiny_config, tmp_path, capfd):
    options = {'default_hooks.checkpoint': dict(by_epoch=False, max_keep_ckpts=-1)}
    options |= {'train_cfg.max_epochs': 1}
    train(make_tiny_config(tmp_path, **options))
    options |= {'train_dataloader.dataset.split': 'other', 'resume': True}
    runner = train(
        make_tiny_config(tmp_path / 'resumed', load_from=str(tmp_path / 'iter_2.pth'), **options)
    )
    log = capfd.readouterr().err
    assert 'the training data has changed' in log and 'restarting epoch 1' in log
    assert runner.train_loop.num_updates == 2 + 3  # the saved steps, then a whole epoch
    assert 'training set contains' not in log


def test_training_warns_about_validation_leakage(make_tiny_config, records_path, capfd):
    directory = records_path.parent
    shutil.copy(directory / '0.png', directory / 'copy.png')
    (directory / '3.png').rename(directory / 'unique.png')
    # Keep one of the three records of each image, except for the renamed image.
    records_path.write_text('\n'.join(records_path.read_text().splitlines()[:9:3]))
    val_records = [dict(image=name, text='red', boxes=[]) for name in ('copy.png', 'unique.png')]
    (directory / 'val.jsonl').write_text('\n'.join(map(json.dumps, val_records)))
    pipeline = [dict(type='ResizeLongSide', size=96), dict(type='PackGroundingInputs')]
    config = make_tiny_config(directory / 'work', **{'train_cfg': dict(max_epochs=1, val_begin=9)})
    for split, file in (('train', records_path), ('val', directory / 'val.jsonl')):
        dataset = dict(type='GroundingDataset', ann_file=str(file), pipeline=pipeline)
        config[f'{split}_dataloader']['dataset'] = dataset
    train(config)
    assert 'contains 1 of 2 validation images, such as copy.png' in capfd.readouterr().err


def test_last_checkpoint_is_saved_once_with_final_threshold(make_tiny_config, tmp_path, capfd):
    # Runs of one name that start in the same second share a logger, including its level.
    overrides = {'experiment_name': 'saved_once', 'val_evaluator.calibrate': True}
    runner = train(make_tiny_config(tmp_path, log_level='INFO', **overrides))
    assert capfd.readouterr().err.count(f'saved {tmp_path}/epoch_2.pth') == 1
    spec = torch.load(tmp_path / 'epoch_2.pth')['meta']['spec']
    assert spec['model']['presence_threshold'] == runner.model.presence_threshold
