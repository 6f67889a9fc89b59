import pytest
import torch

from irvg_mm.apis.train import evaluate, train
from irvg_mm.errors import InputError

RUN_FILES_PATTERN = '[!.]*.p[ty]*'  # *.pth and *.py, except for hidden files
SAVE_EVERY_STEP = {
    'default_hooks.checkpoint.by_epoch': False,
    'default_hooks.checkpoint.max_keep_ckpts': -1,
    'model.decoder.dropout': 0.1,
}


def get_learning_rate(runner):
    return runner.optim_wrapper.optimizer.param_groups[0]['lr']


@pytest.fixture(scope='module')
def uninterrupted_run(make_tiny_config, tmp_path_factory):
    work_dir = tmp_path_factory.mktemp('uninterrupted')
    return work_dir, train(make_tiny_config(work_dir, **SAVE_EVERY_STEP))


def resume_from(make_tiny_config, work_dir, checkpoint_path, **overrides):
    config = make_tiny_config(
        work_dir, resume=True, load_from=str(checkpoint_path), **SAVE_EVERY_STEP, **overrides
    )
    return train(config)


@pytest.mark.parametrize('step', [2, 3, 4])
def test_resume_matches_uninterrupted_run(make_tiny_config, uninterrupted_run, tmp_path, step):
    work_dir, reference = uninterrupted_run
    runner = resume_from(make_tiny_config, tmp_path, work_dir / f'iter_{step}.pth')
    weights = runner.model.state_dict()
    assert all(weights[name].equal(tensor) for name, tensor in reference.model.state_dict().items())


def test_resume_restarts_epoch_when_batch_size_changes(
    make_tiny_config, uninterrupted_run, tmp_path, capfd
):
    overrides = {'train_dataloader.batch_size': 1}
    resume_from(make_tiny_config, tmp_path, uninterrupted_run[0] / 'iter_4.pth', **overrides)
    assert 'batch_size from 2 to 1; restarting epoch 2' in capfd.readouterr().err
    assert {path.stem for path in tmp_path.glob('iter_*')} == {
        f'iter_{step}' for step in range(7, 13)
    }


def test_resume_of_finished_run_does_not_restart(
    make_tiny_config, uninterrupted_run, tmp_path, capfd
):
    overrides = {'train_dataloader.batch_size': 1}
    resume_from(make_tiny_config, tmp_path, uninterrupted_run[0] / 'epoch_2.pth', **overrides)
    log = capfd.readouterr().err
    assert 'epochs are already complete' in log and 'restarting' not in log


def test_resume_uses_current_learning_rate(make_tiny_config, uninterrupted_run, tmp_path):
    work_dir, reference = uninterrupted_run
    doubled_lr = {'optim_wrapper.optimizer.lr': 2 * reference.cfg.optim_wrapper.optimizer.lr}
    runner = resume_from(make_tiny_config, tmp_path, work_dir / 'iter_4.pth', **doubled_lr)
    assert get_learning_rate(runner) == pytest.approx(2 * get_learning_rate(reference))


def test_auto_resume_without_checkpoint_uses_load_from(make_tiny_config, checkpoint, tmp_path):
    zero_lr = {'optim_wrapper.optimizer.lr': 0.0, 'train_cfg.max_epochs': 1}
    runner = train(make_tiny_config(tmp_path, resume='auto', load_from=str(checkpoint), **zero_lr))
    name = 'network.decoder.query_sources.0.embeddings'
    assert runner.model.state_dict()[name].equal(torch.load(checkpoint)['state_dict'][name])
    assert runner.iter == 3


def test_new_run_backs_up_previous_checkpoints(make_tiny_config, tmp_path):
    train(make_tiny_config(tmp_path))
    original_files = {path.name: path.read_bytes() for path in tmp_path.glob(RUN_FILES_PATTERN)}
    with pytest.raises(InputError, match='does not fit'):
        train(make_tiny_config(tmp_path, **{'model.data_preprocessor.canvas': 64}))
    assert {
        path.name: path.read_bytes() for path in tmp_path.glob(RUN_FILES_PATTERN)
    } == original_files
    assert 'irvg_tiny_shapes.py' in original_files
    train(make_tiny_config(tmp_path, **{'train_cfg.max_epochs': 1}))
    assert {path.name: path.read_bytes() for path in tmp_path.glob('before_*/*')} == original_files


@pytest.mark.parametrize(
    ('key', 'value'),
    [('neck.merge', 'sum'), ('decoder.num_heads', 8), ('text_encoder.last_layers', 1)],
)
def test_evaluate_rejects_spec_mismatch_with_equal_shapes(
    make_tiny_config, checkpoint, tmp_path, key, value
):
    with pytest.raises(InputError, match=f'trained with model.{key} = '):
        evaluate(make_tiny_config(tmp_path, **{f'model.{key}': value}), checkpoint)


def test_resume_from_other_run_backs_up_local_checkpoints(
    make_tiny_config, uninterrupted_run, tmp_path
):
    train(make_tiny_config(tmp_path, **{'default_hooks.checkpoint.save_best': ['acc', 'r_mix']}))
    original_names = {path.name for path in tmp_path.glob(RUN_FILES_PATTERN)}
    assert sum(name.startswith('best_') for name in original_names) == 2
    resume_from(make_tiny_config, tmp_path, uninterrupted_run[0] / 'iter_6.pth')
    assert {path.name for path in tmp_path.glob('before_*/*')} == original_names


def test_resume_keeps_saved_pretrained_names(make_tiny_config, uninterrupted_run, tmp_path, capfd):
    overrides = {'model.image_encoder.pretrained': 'cleaned.pth'}
    resume_from(make_tiny_config, tmp_path, uninterrupted_run[0] / 'iter_4.pth', **overrides)
    assert 'started from None, not cleaned.pth' in capfd.readouterr().err
    spec = torch.load(tmp_path / 'epoch_2.pth')['meta']['spec']
    assert spec['model']['image_encoder']['pretrained'] is None
