"""Small models of each design, with random weights, and generated images of several sizes."""

import json
import os

import numpy as np
import pytest
from PIL import Image

# Not a power of two, so that division by it is inexact.
CANVAS = 224
IMAGE_SIZES = [(224, 96), (192, 224), (224, 224), (224, 150)]
TEXTS = ['the red circle', 'a dot', 'the small square above the large blue triangle']
STARTER_CONFIG = 'irvg_mm::irvg_plus/irvg-plus_owlvit_siglip2_starter.py'
PEAK_QUERIES = dict(type='PeakQueries')
PLUS_OVERRIDES = {'model.decoder.presence': 'none', 'model.data_preprocessor.bucket_step': 128}
DESIGNS = {
    'paper': {'model.decoder.num_queries': 3},
    'peaks': PLUS_OVERRIDES | {'model.decoder.queries': PEAK_QUERIES},
    'several': PLUS_OVERRIDES
    | {'model.decoder.queries': PEAK_QUERIES, 'model.decoder.several_targets': True},
    # As in fine-tuning: both towers are frozen, and their features cached.
    'detr': PLUS_OVERRIDES
    | {
        'model.image_encoder.num_objects': 5,
        'model.adapter': dict(type='TowerAdapter', width=32, pool=2),
        'model.decoder.queries': [dict(type='DetrQueries', object_dims=64), PEAK_QUERIES],
        'custom_hooks': [dict(type='FreezeTowersHook', epochs=None), dict(type='FeatureCacheHook')],
    },
    'open': {},  # the starter's architecture
}
SLOW_MARKS = {'peaks': pytest.mark.slow}  # 'several' and 'detr' together cover all of its modules


@pytest.fixture(params=[pytest.param(name, marks=SLOW_MARKS.get(name, ())) for name in DESIGNS])
def design(request):
    return request.param


@pytest.fixture(scope='session')
def designs(pytestconfig):
    return [name for name in DESIGNS if name not in SLOW_MARKS or pytestconfig.getoption('device')]


@pytest.fixture(scope='session')
def device_records_path(tmp_path_factory):
    directory, lines = tmp_path_factory.mktemp('images'), []
    for index, (width, height) in enumerate(IMAGE_SIZES):
        patches = np.random.default_rng(index).integers(0, 256, (4, 4, 3), dtype=np.uint8)
        Image.fromarray(patches).resize((width, height)).save(directory / f'{index}.png')
        gt_boxes = [[[10 + 9 * index, 20, 80, 70]], [], [[90, 5 * index, 180, 90]]]
        for text, boxes in zip(TEXTS, gt_boxes, strict=True):
            lines.append(json.dumps({'image': f'{index}.png', 'text': text, 'boxes': boxes}))
    (directory / 'records.jsonl').write_text('\n'.join(lines) + '\n')
    plural = dict(text='both red circles', boxes=[[10, 20, 80, 70], [100, 30, 170, 90]])
    lines[::3] = [json.dumps(json.loads(line) | plural) for line in lines[::3]]
    (directory / 'several.jsonl').write_text('\n'.join(lines) + '\n')
    return directory / 'records.jsonl'


@pytest.fixture(scope='session')
def write_config(make_tiny_config, tiny_starter_overrides, device_records_path, tmp_path_factory):
    """A function that writes a design's config to a new directory, with `work` as its work_dir.

    The config loads a file of random weights, and trains for two epochs of two steps.
    """
    import torch
    from mmdet.registry import MODELS
    from mmengine.registry import init_default_scope

    from irvg_mm.apis.config import load_config

    def write_design_config(design, **overrides):
        directory = tmp_path_factory.mktemp(design)
        common_overrides = {
            'model.data_preprocessor.canvas': CANVAS,
            'model.neck.num_stages': 1,
            'model.decoder.num_stages': 1,
            'model.image_encoder.backbone.norm_eval': True,
            'load_from': str(directory / 'random.pth'),
            'train_cfg.val_interval': 2,
            'param_scheduler': [],
        }
        config = make_tiny_config(
            directory / 'work', **common_overrides | DESIGNS[design] | overrides
        )
        if design == 'open':
            no_dropout = {'model.adapter.dropout': 0.0, 'model.decoder.queries.dropout': 0.0}
            starter_config = load_config(STARTER_CONFIG, tiny_starter_overrides)
            starter_config.merge_from_dict(
                no_dropout | {'model.text_encoder.lexicon': str(device_records_path)}
            )
            config.model = starter_config.model
        dataset_cfg = dict(
            type='GroundingDataset',
            data_root=str(device_records_path.parent),
            ann_file=device_records_path.name,
        )
        resize, pack = dict(type='ResizeLongSide', size=CANVAS), dict(type='PackGroundingInputs')
        masking = [] if design == 'detr' else [dict(type='MaskReferences', count=1)]
        transforms = [resize, *masking, pack]
        config.train_dataloader.dataset = dict(dataset_cfg, texts_per_photo=3, pipeline=transforms)
        if design == 'several':
            config.train_dataloader.dataset.ann_file = 'several.jsonl'
        for loader in (config.val_dataloader, config.test_dataloader):
            loader.dataset = dict(dataset_cfg, test_mode=True, pipeline=[resize, pack])
        init_default_scope('mmdet')
        torch.manual_seed(0)
        torch.save({'state_dict': MODELS.build(config.model).state_dict()}, config.load_from)
        source = ''.join(f'{key} = {value!r}\n' for key, value in config.to_dict().items())
        (directory / 'config.py').write_text(source)
        return directory / 'config.py'

    return write_design_config


@pytest.fixture(scope='session')
def environment(repository_root):
    """The environment for subprocesses, which imports this repository even if not installed."""
    paths = [str(repository_root), *filter(None, [os.environ.get('PYTHONPATH')])]
    return os.environ | {'PYTHONPATH': os.pathsep.join(paths), 'HF_HUB_OFFLINE': '1'}
