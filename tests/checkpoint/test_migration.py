"""The edge cases of the migration. `tests/released` covers the files of earlier releases."""

import shutil

import pytest
import torch
from torch import nn

from irvg_mm.apis.config import load_config
from irvg_mm.apis.model_zoo import load_model
from irvg_mm.apis.train import build_runner
from irvg_mm.checkpoint.io import read_model_file
from irvg_mm.checkpoint.migration import FORMAT_VERSION, migrate_checkpoint, migrate_custom_keys
from irvg_mm.engine.checkpoint_manager import CheckpointManager
from irvg_mm.errors import InputError
from irvg_mm.models import PeakQueries, QuerySource
from irvg_mm.models.layers.transformer import TextAttentionPooling


class CustomQueries(QuerySource):
    """Uses former attribute names of `PeakQueries`, and one built-in layer."""

    def __init__(self):
        super().__init__()
        self.guess = nn.Linear(2, 2)
        self.wishes = TextAttentionPooling(2, 2)


class ExtendedPeakQueries(PeakQueries):
    def __init__(self):
        super().__init__(embed_dims=2, word_dims=2)
        self.place = nn.Linear(2, 2)


@pytest.fixture
def released_directory(repository_root):
    return repository_root / 'tests/released'


@pytest.mark.parametrize(
    ('module_class', 'stored_name', 'expected_name'),
    [
        (CustomQueries, 'guess.weight', 'guess.weight'),
        (CustomQueries, 'wishes.gates.weight', 'wishes.attention_scorer.weight'),
        (CustomQueries, 'unknown.guess.weight', 'unknown.guess.weight'),
        (ExtendedPeakQueries, 'guess.weight', 'prediction_head.weight'),
        (ExtendedPeakQueries, 'place.weight', 'place.weight'),
    ],
)
def test_migration_renames_only_builtin_attributes(module_class, stored_name, expected_name):
    checkpoint = {
        'state_dict': {f'0.{stored_name}': torch.ones(1)},
        'ema_state_dict': {'steps': torch.ones(1), f'module.0.{stored_name}': torch.ones(1)},
    }
    for _ in range(2):  # the migration is idempotent
        migrate_checkpoint(checkpoint, nn.ModuleList([module_class()]))
        assert list(checkpoint['state_dict']) == [f'0.{expected_name}']
        assert list(checkpoint['ema_state_dict']) == ['steps', f'module.0.{expected_name}']


def test_migration_keeps_early_stopping_state():
    message_hub = {'runtime_info': {'settling': (0.5, 7)}, 'resumed_keys': {'settling': True}}
    migrate_checkpoint({'message_hub': message_hub}, nn.Identity())
    assert message_hub['runtime_info'] == {'early_stopping': (0.5, 7)}
    assert message_hub['resumed_keys'] == {'early_stopping': True}


def test_bare_state_dict_is_migrated(released_directory, tmp_path):
    state_dict = torch.load(released_directory / 'plus_epoch_1.pth')['state_dict']
    torch.save(state_dict, tmp_path / 'bare.pth')
    model = load_model(released_directory / 'plus.py', tmp_path / 'bare.pth').model
    expected = state_dict['network.decoder.existence.weight']
    assert model.network.decoder.presence_head.weight.equal(expected)


def test_checkpoint_manager_finds_format_1_checkpoint(released_directory, tmp_path):
    path = shutil.copy(released_directory / 'paper_epoch_1.pth', tmp_path / 'epoch_1.pth')
    assert CheckpointManager.find_latest(tmp_path) == path


def test_newer_checkpoint_is_rejected(tmp_path):
    meta = {'spec': {'format_version': FORMAT_VERSION + 1}}
    torch.save({'meta': meta, 'state_dict': {}}, tmp_path / 'epoch_1.pth')
    with pytest.raises(InputError, match=f'format version {FORMAT_VERSION + 1}.*upgrade irvg_mm'):
        read_model_file(tmp_path / 'epoch_1.pth')


def test_custom_keys_match_former_names(released_directory, tmp_path):
    custom_keys = {'decoder': {'lr_mult': 2}, 'decoder.existence': {'lr_mult': 0.25}}
    overrides = {'work_dir': str(tmp_path), 'optim_wrapper.paramwise_cfg.custom_keys': custom_keys}
    runner = build_runner(load_config(released_directory / 'paper.py', overrides))
    groups = runner.build_optim_wrapper(runner.optim_wrapper).optimizer.param_groups
    learning_rates = {parameter: group['lr'] for group in groups for parameter in group['params']}
    decoder = runner.model.network.decoder
    assert learning_rates[decoder.presence_head.weight] == pytest.approx(0.0025)
    assert learning_rates[decoder.box_head[0].weight] == pytest.approx(0.02)


def test_custom_keys_of_custom_modules_are_unchanged():
    custom_keys = {'guess': {'lr_mult': 0.1}}
    assert migrate_custom_keys(custom_keys, CustomQueries()) == custom_keys


def test_resume_rejects_different_parameter_groups(released_directory, tmp_path):
    shutil.copy(released_directory / 'paper_epoch_1.pth', tmp_path / 'epoch_1.pth')
    overrides = {'work_dir': str(tmp_path), 'resume': True}
    overrides['optim_wrapper.paramwise_cfg.custom_keys.presence_head'] = {'lr_mult': 0.1}
    with pytest.raises(InputError, match='parameter groups have sizes'):
        build_runner(load_config(released_directory / 'paper.py', overrides)).train()
