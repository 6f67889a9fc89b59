import subprocess
import sys
from pathlib import Path

import mmdet
import pytest
import torch
from mmdet.registry import HOOKS, MODELS
from mmengine.dataset import Compose
from mmengine.registry import init_default_scope

from irvg_mm.apis.config import CONFIG_ROOT, load_config
from irvg_mm.apis.train import train

CONFIGS = sorted(path for path in CONFIG_ROOT.glob('*/*.py') if path.parent.name != '_base_')
PAPER_CONFIG = CONFIG_ROOT / 'irvg/irvg_r101_bert_1xb16-90e_refcocog-umd.py'
DINOV2 = dict(model_type='dinov2', patch_size=2)
SMALL_SIZES = dict(hidden_size=16, num_hidden_layers=1, num_attention_heads=2, image_size=32)


def use_random_towers(config, vocabulary):
    """Use random towers of the same size. BERT-base is the default of transformers."""
    if config.model.text_encoder.pretrained:
        config.model.text_encoder.update(
            pretrained=None, architecture=dict(model_type='bert'), tokenizer=list(vocabulary)
        )
    if config.model.image_encoder.type == 'TransformersImageEncoder':
        config.model.image_encoder.architecture = DINOV2
    config.model.image_encoder.pretrained = None
    return config


@pytest.mark.parametrize('path', CONFIGS, ids=lambda path: path.stem)
def test_config_builds(path, tiny_starter_overrides, scene_vocabulary):
    is_open_vocabulary = 'owlvit' in path.stem
    config = (
        load_config(path, tiny_starter_overrides)
        if is_open_vocabulary
        else use_random_towers(load_config(path), scene_vocabulary)
    )
    if config.model.type == 'OwnClassesIRVG':
        config.model.classes = ['circle']
        config.model.image_encoder.detailer.update(
            pretrained=None, architecture=DINOV2 | SMALL_SIZES
        )
    init_default_scope('mmdet')
    with torch.device('cpu' if is_open_vocabulary else 'meta'):
        model = MODELS.build(config.model)
    for hook in [*config.default_hooks.values(), *config.get('custom_hooks', [])]:
        HOOKS.build(hook)
    transforms = {}
    for split in ('train', 'val', 'test'):
        pipeline = Compose(config[f'{split}_dataloader'].dataset.pipeline)
        transforms[split] = {
            type(transform).__name__: transform for transform in pipeline.transforms
        }
    assert transforms['test']['ResizeLongSide'].sizes == [config.model.data_preprocessor.canvas]
    assert (model.network.neck is None) == ('no-imvf' in path.stem)
    assert (model.network.center_head is None) == ('no-mrcs' in path.stem)
    uses_masking = 'no-mrcs' not in path.stem and 'no-masking' not in path.stem
    is_cached = 'plus_r50' in path.stem or (is_open_vocabulary and 'refcoco' not in path.stem)
    assert ('MaskReferences' in transforms['train']) == (uses_masking and not is_cached)
    assert model.network.decoder.with_box_refine == ('irvg-plus' in path.stem)


def test_full_size_config_trains_one_step_and_tests(records_path, tmp_path, scene_vocabulary):
    records_path.write_text(records_path.read_text().splitlines()[0])
    config = load_config(PAPER_CONFIG, {'work_dir': str(tmp_path), 'log_level': 'WARNING'})
    use_random_towers(config, scene_vocabulary)
    config.merge_from_dict(
        {'train_cfg.max_epochs': 1, 'custom_hooks': [], 'default_hooks.checkpoint': None}
    )
    config.val_cfg = config.val_dataloader = config.val_evaluator = None
    for loader in (config.train_dataloader, config.test_dataloader):
        loader.update(num_workers=0, persistent_workers=False)
        loader.dataset.update(ann_file=str(records_path), image_root=None)
    runner = train(config)
    assert runner.iter == 1 and runner.message_hub.get_scalar('train/grad_norm').current() > 0
    groups = runner.optim_wrapper.optimizer.param_groups
    learning_rates = {
        id(tensor): round(group['lr'], 9) for group in groups for tensor in group['params']
    }
    for name, tensor in runner.model.named_parameters():
        if tensor.requires_grad:
            assert learning_rates[id(tensor)] == (1e-5 if '_encoder.' in name else 3e-4), name
    assert len(groups) <= 4
    assert runner.test()['t_acc'] == 100


def test_mmdetection_train_script_trains_tiny_config(tmp_path):
    script = Path(mmdet.__file__).parent / '.mim/tools/train.py'
    options = ['train_dataloader.dataset.num_scenes=8', 'val_dataloader.dataset.num_scenes=2']
    command = [script, CONFIG_ROOT / 'irvg/irvg_tiny_shapes.py', '--work-dir', tmp_path]
    subprocess.run(
        [sys.executable, *command, '--cfg-options', *options, 'train_cfg.max_epochs=2'], check=True
    )
    assert torch.load(tmp_path / 'epoch_2.pth')['meta']['iter'] == 2


@pytest.mark.parametrize('path', CONFIGS, ids=lambda path: path.stem)
def test_config_does_not_validate_on_test_split(path):
    config = load_config(path)
    train, val = config.train_dataloader.dataset, config.val_dataloader.dataset
    assert 'test' not in str(val.get('ann_file', val.get('split')))
    assert not train.get('false_alarms') or val.get('false_alarms')
    if 'mixed' in path.stem:
        assert train.skip_photos_of == config.test_dataloader.dataset.ann_file
