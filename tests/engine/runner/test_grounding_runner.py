import copy
import shutil
from unittest.mock import Mock

import pytest
import torch
from mmengine.hooks import Hook
from mmengine.runner import Runner
from safetensors.torch import load_file

from irvg_mm.apis.train import build_runner, evaluate, train
from irvg_mm.engine import Bf16OptimWrapper
from irvg_mm.engine.runner import grounding_runner
from irvg_mm.errors import InputError, IrvgError

QUERY_EMBEDDINGS = 'network.decoder.query_sources.0.embeddings'
STEPS_PER_EPOCH = 3


class BeforeStepHook(Hook):
    def __init__(self, callback):
        self.callback = callback

    def before_train_iter(self, runner, batch_idx, data_batch=None):
        self.callback(runner)


def train_with_callback(config, callback):
    runner = build_runner(config)
    runner.register_hook(BeforeStepHook(callback))
    runner.train()
    return runner


def test_towers_load_pretrained_weights_and_train_after_unfreezing(
    make_tiny_config, build_model, bert_directory, tmp_path
):
    tower_options = {
        'add_positions': False,
        'backbone.norm_eval': True,
        'backbone.frozen_stages': 1,
    }
    tower_options = {f'image_encoder.{key}': value for key, value in tower_options.items()}
    detr_weights = build_model(**tower_options).towers['image'].state_dict()
    detr_weights = {
        name: tensor + 0.01 if tensor.is_floating_point() else tensor
        for name, tensor in detr_weights.items()
    }
    torch.save({'model': detr_weights}, tmp_path / 'detr.pth')
    bert_weights = load_file(bert_directory / 'model.safetensors')
    pretrained_weights = {
        f'network.image_encoder.{name}': tensor for name, tensor in detr_weights.items()
    }
    pretrained_weights |= {
        f'network.text_encoder.model.{name}': tensor
        for name, tensor in bert_weights.items()
        if 'pooler' not in name
    }
    config = make_tiny_config(
        tmp_path,
        **{f'model.{key}': value for key, value in tower_options.items()},
        **{'model.image_encoder.pretrained': str(tmp_path / 'detr.pth')},
        custom_hooks=[dict(type='FreezeTowersHook', epochs=1)],
    )
    config.model.text_encoder = dict(type='BertTextEncoder', pretrained=str(bert_directory))
    snapshots = []
    runner = train_with_callback(
        config, lambda runner: snapshots.append(copy.deepcopy(runner.model.state_dict()))
    )

    def find_changed_keys(weights):
        return {
            name for name, tensor in pretrained_weights.items() if not weights[name].equal(tensor)
        }

    # At step 0, and at the end of the first epoch.
    assert find_changed_keys(snapshots[0]) == find_changed_keys(snapshots[STEPS_PER_EPOCH]) == set()
    assert not snapshots[STEPS_PER_EPOCH][QUERY_EMBEDDINGS].equal(snapshots[0][QUERY_EMBEDDINGS])
    changed_keys = find_changed_keys(runner.model.state_dict())
    for fragment in ('backbone.layer2.0.conv1', 'projection', 'layers.0.ffn', 'word_embeddings'):
        assert any(fragment in name for name in changed_keys), fragment
    assert not any('backbone.layer1' in name or 'backbone.conv1' in name for name in changed_keys)


def test_freeze_hook_rejects_random_tower(make_tiny_config, tmp_path):
    with pytest.raises(InputError, match='image tower has random weights'):
        train(make_tiny_config(tmp_path, custom_hooks=[dict(type='FreezeTowersHook', epochs=1)]))


def test_freeze_hook_rejects_tower_missing_from_partial_load(make_tiny_config, tmp_path):
    torch.save({QUERY_EMBEDDINGS: torch.zeros(1, 64)}, tmp_path / 'partial.pth')
    hooks = [dict(type='FreezeTowersHook', epochs=1)]
    load_options = dict(load_from=str(tmp_path / 'partial.pth'), allow_partial_load=True)
    with pytest.raises(InputError, match='image tower has random weights'):
        train(make_tiny_config(tmp_path, custom_hooks=hooks, **load_options))


def test_train_loop_requires_epoch_sampler(make_tiny_config, tmp_path):
    with pytest.raises(InputError, match='EpochSampler'):
        train(make_tiny_config(tmp_path, **{'train_dataloader.sampler.type': 'DefaultSampler'}))


@pytest.mark.parametrize(
    ('corrupt', 'message'),
    [
        (
            lambda model: model.get_parameter(QUERY_EMBEDDINGS).data.fill_(torch.nan),
            'the loss is nan',
        ),
        # A finite loss with an infinite gradient, on the step just before a save.
        (
            lambda model: model.get_parameter(QUERY_EMBEDDINGS).register_hook(
                lambda grad: grad / 0
            ),
            'contains NaN or infinity',
        ),
    ],
)
def test_non_finite_step_keeps_last_valid_checkpoint(make_tiny_config, tmp_path, corrupt, message):
    overrides = {'default_hooks.checkpoint.max_keep_ckpts': 1}
    with pytest.raises(IrvgError, match=message):
        train_with_callback(
            make_tiny_config(tmp_path, **overrides),
            lambda runner: runner.iter == 2 * STEPS_PER_EPOCH - 1 and corrupt(runner.model),
        )
    assert {path.name for path in tmp_path.glob('*.pth')} == {
        'epoch_1.pth',
        'best_r_mix_epoch_1.pth',
    }
    weights = torch.load(tmp_path / 'epoch_1.pth', weights_only=True)['state_dict']
    assert all(tensor.isfinite().all() for tensor in weights.values())


def test_amp_uses_bf16(make_tiny_config, tmp_path):
    amp_options = {'optim_wrapper.type': 'AmpOptimWrapper', 'optim_wrapper.loss_scale': 'dynamic'}
    runner = build_runner(make_tiny_config(tmp_path, **amp_options, **{'train_cfg.max_epochs': 1}))
    dtypes = []
    layer = runner.model.network.neck.stages[0].text_attention
    layer.register_forward_hook(lambda _, __, output: dtypes.append(output.dtype))
    runner.train()
    assert isinstance(runner.optim_wrapper, Bf16OptimWrapper)
    assert dtypes == [torch.bfloat16] * STEPS_PER_EPOCH + [torch.float32]  # fp32 in validation


def test_evaluate_rejects_mismatched_weights(make_tiny_config, checkpoint, tmp_path):
    with pytest.raises(InputError, match=r'epoch_2\.pth: the weights do not fit .* missing'):
        evaluate(make_tiny_config(tmp_path, **{'model.neck.num_stages': 3}), checkpoint)


def test_finetuning_loads_compatible_weights(make_tiny_config, checkpoint, tmp_path):
    saved_weights, name = torch.load(checkpoint)['state_dict'], 'network.neck.stages.1.norm.weight'
    config = make_tiny_config(tmp_path, load_from=str(checkpoint), **{'model.neck.num_stages': 3})
    snapshots = []
    train_with_callback(
        config, lambda runner: snapshots.append(runner.model.state_dict()[name].clone())
    )
    assert snapshots[0].equal(saved_weights[name]) and not snapshots[1].equal(saved_weights[name])


def test_mmengine_runner_tests_and_resumes_checkpoints(make_tiny_config, checkpoint, tmp_path):
    config = make_tiny_config(
        tmp_path / 'mmengine', load_from=str(shutil.copy(checkpoint, tmp_path))
    )
    expected = evaluate(make_tiny_config(tmp_path / 'grounding'), checkpoint)
    assert Runner.from_cfg(config).test() == expected
    config.merge_from_dict({'resume': True, 'train_cfg.max_epochs': 3})
    Runner.from_cfg(config).train()
    assert torch.load(tmp_path / 'mmengine/epoch_3.pth')['meta']['iter'] == 3 * STEPS_PER_EPOCH


def test_initial_checkpoint_is_read_once(make_tiny_config, checkpoint, tmp_path, monkeypatch):
    read_model_file = Mock(wraps=grounding_runner.read_model_file)
    monkeypatch.setattr(grounding_runner, 'read_model_file', read_model_file)
    train(make_tiny_config(tmp_path, load_from=str(checkpoint), **{'train_cfg.max_epochs': 1}))
    read_model_file.assert_called_once()
