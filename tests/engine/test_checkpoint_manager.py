import shutil

import pytest
import torch

from irvg_mm.apis.config import load_config
from irvg_mm.apis.train import evaluate, train
from irvg_mm.compat import disable_config_formatting
from irvg_mm.errors import InputError
from irvg_mm.evaluation.metrics_file import write_metrics

SNAPSHOT_NAME = 'irvg_tiny_shapes.py'
ONE_EPOCH = {'train_cfg.max_epochs': 1}


@pytest.fixture
def work_dir(checkpoint, tmp_path):
    """A copy of a finished run's work directory."""
    return shutil.copytree(checkpoint.parent, tmp_path / 'work')


def read_backups(work_dir):
    return {path.name: path.read_bytes() for path in work_dir.glob('before_*/*')}


def test_evaluate_writes_no_config_snapshot(make_tiny_config, work_dir, tmp_path):
    snapshot = (work_dir / SNAPSHOT_NAME).read_bytes()
    for directory in (work_dir, tmp_path / 'new'):
        evaluate(make_tiny_config(directory), work_dir / 'epoch_2.pth')
    assert (work_dir / SNAPSHOT_NAME).read_bytes() == snapshot
    assert not (tmp_path / 'new' / SNAPSHOT_NAME).exists()


@pytest.mark.parametrize('resume', [False, 'auto'])
def test_edited_snapshot_requires_overwrite(make_tiny_config, work_dir, resume):
    edited_text = (work_dir / SNAPSHOT_NAME).read_text() + '# edited\n'
    (work_dir / SNAPSHOT_NAME).write_text(edited_text)
    options = {'resume': resume, 'train_cfg.max_epochs': 3 if resume else 1}
    with pytest.raises(InputError, match=f'{SNAPSHOT_NAME}: .*--overwrite'):
        train(make_tiny_config(work_dir, **options))
    assert (work_dir / SNAPSHOT_NAME).read_text() == edited_text
    train(make_tiny_config(work_dir, **options, overwrite=True))
    assert 'overwrite' not in load_config(work_dir / SNAPSHOT_NAME)
    assert read_backups(work_dir)[SNAPSHOT_NAME] == edited_text.encode()


def test_resume_replaces_own_snapshot(make_tiny_config, work_dir):
    train(make_tiny_config(work_dir, resume='auto', **{'train_cfg.max_epochs': 3}))
    assert load_config(work_dir / SNAPSHOT_NAME).train_cfg.max_epochs == 3
    assert not read_backups(work_dir)


def test_resume_accepts_run_without_checksum_or_digests(make_tiny_config, work_dir):
    (work_dir / f'.{SNAPSHOT_NAME}.irvg').unlink()
    for path in work_dir.glob('*.pth'):
        state = torch.load(path)
        del state['meta']['dataset_summaries']
        torch.save(state, path)
    snapshot = (work_dir / SNAPSHOT_NAME).read_bytes()
    assert train(make_tiny_config(work_dir, resume='auto', **{'train_cfg.max_epochs': 3})).iter == 9
    assert read_backups(work_dir) == {SNAPSHOT_NAME: snapshot}


@pytest.mark.parametrize('name', [f'work/{SNAPSHOT_NAME}', 'work/child.py', SNAPSHOT_NAME])
def test_snapshot_never_replaces_source_config_or_bases(work_dir, tmp_path, name):
    snapshot = (work_dir / SNAPSHOT_NAME).read_bytes()
    if not (config_path := tmp_path / name).exists():
        config_path.write_text(f'_base_ = {str(work_dir / SNAPSHOT_NAME)!r}  # edited\n')
    text = config_path.read_text()
    config = load_config(config_path, {'work_dir': str(work_dir), 'overwrite': True, **ONE_EPOCH})
    disable_config_formatting(config)
    train(config)
    assert config_path.read_text() == text and (work_dir / SNAPSHOT_NAME).read_bytes() == snapshot


def test_conflicting_user_files_are_backed_up(make_tiny_config, tmp_path):
    (work_dir := tmp_path / 'work').mkdir()
    conflicting_names = ['last_checkpoint', 'best_r_mix_epoch_1.pth', 'iter_9.pth']
    unrelated_names = ['.lock', '.epoch_my.tmp', '../linked']
    for name in conflicting_names + unrelated_names:
        (work_dir / name).write_text('user data')
    (work_dir / 'epoch_1.pth').symlink_to(tmp_path / 'linked')
    train(make_tiny_config(work_dir, **ONE_EPOCH))
    backup_names = [*conflicting_names, 'epoch_1.pth']
    assert read_backups(work_dir) == dict.fromkeys(backup_names, b'user data')
    assert all((work_dir / name).read_text() == 'user data' for name in unrelated_names)


@pytest.mark.parametrize('resume', [False, True])
def test_load_from_checkpoint_and_user_copy_are_kept(make_tiny_config, work_dir, resume):
    original_bytes = (work_dir / 'epoch_1.pth').read_bytes()
    (work_dir / 'epoch_100.pth').write_bytes(original_bytes)
    options = {'default_hooks.checkpoint.max_keep_ckpts': 1}
    train(
        make_tiny_config(
            work_dir, resume=resume, load_from=str(work_dir / 'epoch_1.pth'), **options
        )
    )
    kept_names = {
        path.name for path in work_dir.rglob('*.pth') if path.read_bytes() == original_bytes
    }
    assert kept_names == {'epoch_1.pth', 'epoch_100.pth'}


@pytest.mark.parametrize('is_generated', [True, False])
def test_previous_metrics_are_backed_up_with_checkpoints(make_tiny_config, work_dir, is_generated):
    write_metrics(work_dir, {'acc': 1}, work_dir / 'epoch_2.pth', {})
    if not is_generated:
        (work_dir / 'metrics.json').write_text('user data')
    train(make_tiny_config(work_dir, **ONE_EPOCH))
    assert ('metrics.json' in read_backups(work_dir)) == is_generated
    assert (work_dir / 'metrics.json').exists() != is_generated
