import shutil
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from mmdet.registry import MODELS
from mmengine.registry import init_default_scope

from irvg_mm.apis import exporting
from irvg_mm.apis.exporting import export_model
from irvg_mm.checkpoint.spec import create_spec
from irvg_mm.cli.main import main
from irvg_mm.deployment.runtimes import require_packages

# Tracing takes seconds, so two single-stage models cover all components between them.
SMALL_OPTIONS = {
    'image_encoder.backbone': dict(
        type='ResNet',
        depth=18,
        base_channels=8,
        num_stages=2,
        strides=(2, 2),
        dilations=(1, 1),
        out_indices=(1,),
    ),
    'image_encoder.in_channels': 16,
    'decoder.num_stages': 1,
}
IRVG_OPTIONS = {'neck.num_stages': 1, 'decoder.num_queries': 3, 'presence_threshold': 0.25}
IRVG_PLUS_OPTIONS = {
    'data_preprocessor.bucket_step': 32,
    'image_encoder.num_objects': 5,
    'adapter': dict(type='TowerAdapter', width=32, pool=2),
    'neck': None,
    'center_head': None,
    'decoder.queries': [
        dict(type='DetrQueries', object_dims=64),
        dict(type='PeakQueries', num_queries=3),
    ],
    'decoder.presence': 'none',
    'decoder.several_targets': True,
}


class Export(NamedTuple):
    checkpoint: Path
    directory: Path


@pytest.fixture(scope='session')
def save_model(make_tiny_config, tmp_path_factory):
    """Return a function that saves a random model as `model.pth`, next to a `config.py`.

    The checkpoint's spec has `fold_norms=False`, and the config has `fold_norms=True`.
    """

    def save_checkpoint(options=IRVG_OPTIONS, predicts_presence=True):
        options = SMALL_OPTIONS | {'image_encoder.fold_norms': False} | options
        config = make_tiny_config(**{f'model.{key}': value for key, value in options.items()})
        init_default_scope('mmdet')
        torch.manual_seed(0)
        model = MODELS.build(config.model)
        model.trained_on_absent.fill_(predicts_presence)
        if plural_head := model.network.decoder.plural_head:
            plural_head.trained_on_multiple.fill_(1)
            # Bias both classifiers towards several boxes.
            for layer in (
                plural_head.plural_classifier.projection,
                plural_head.member_classifier[-1],
            ):
                layer.bias.data.add_(3)
        for module in model.modules():  # Folding the default statistics would test nothing.
            if isinstance(module, torch.nn.BatchNorm2d):
                for tensor in (module.weight, module.bias, module.running_mean, module.running_var):
                    tensor.data.uniform_(0.5, 1.5)
        directory = tmp_path_factory.mktemp('model')
        contents = {'meta': {'spec': create_spec(model, config)}, 'state_dict': model.state_dict()}
        torch.save(contents, directory / 'model.pth')
        model_options = config.to_dict()['model']
        model_options['image_encoder']['fold_norms'] = True
        (directory / 'config.py').write_text(f'model = {model_options!r}')
        return directory / 'model.pth'

    return save_checkpoint


@pytest.fixture(scope='session')
def irvg_export(save_model):
    """An IR-VG model that does not predict presence, exported by `irvg export --config`."""
    checkpoint = save_model(predicts_presence=False)
    directory, config = checkpoint.with_name('onnx'), checkpoint.with_name('config.py')
    assert main(['export', str(checkpoint), str(directory), '--config', str(config)]) == 0
    return Export(checkpoint, directory)


@pytest.fixture(scope='session')
def irvg_plus_export(save_model):
    checkpoint = save_model(IRVG_PLUS_OPTIONS)
    return Export(checkpoint, export_model(checkpoint, checkpoint.with_name('onnx')))


@pytest.fixture
def export_copy(irvg_export, tmp_path):
    return shutil.copytree(irvg_export.directory, tmp_path / 'onnx')


@pytest.fixture
def mock_tracer(irvg_export, monkeypatch):
    """Make `export_model` use the graphs of `irvg_export` for every model."""
    graphs = {path.name: path.read_bytes() for path in irvg_export.directory.glob('*.onnx')}
    monkeypatch.setattr(exporting, 'trace_model', lambda *_: graphs)


@pytest.fixture(scope='session')
def onnx():
    require_packages()
    return pytest.importorskip('onnx')
