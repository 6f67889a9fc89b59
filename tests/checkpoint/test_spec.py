import threading
from dataclasses import replace

import pytest
from mmcv.cnn import build_padding_layer
from mmdet.registry import MODELS
from mmengine.registry import Registry
from torch import nn

from irvg_mm import GroundingInferencer
from irvg_mm.apis.publish import publish_model
from irvg_mm.apis.train import train
from irvg_mm.checkpoint.registry import restrict_registry_lookups
from irvg_mm.datasets.generated import ShapesDataset
from irvg_mm.errors import InputError


def test_registry_restriction_is_thread_local_and_patches_nothing():
    original_get, modules = Registry.get, []
    thread = threading.Thread(
        target=lambda: modules.append(MODELS.build({'type': 'torch.nn.Tanh'}))
    )
    with restrict_registry_lookups():
        assert Registry.get is original_get
        with pytest.raises(InputError, match='not registered'):
            build_padding_layer({'type': 'torch.nn.Tanh'})
        thread.start()
        thread.join()
    assert isinstance(modules[0], nn.Tanh)


def test_spec_accumulates_writing_systems_across_fine_tuning(
    make_tiny_config, checkpoint, repository_root, records_path, tmp_path, monkeypatch
):
    load_english_records = ShapesDataset.load_records

    def load_chinese_records(dataset):
        for index, record in enumerate(load_english_records(dataset)):
            yield replace(record, text=chr(ord('一') + index))

    monkeypatch.setattr(ShapesDataset, 'load_records', load_chinese_records)
    for name, source in (('scratch', None), ('tuned', str(checkpoint))):
        train(make_tiny_config(tmp_path / name, load_from=source, **{'train_cfg.max_epochs': 1}))

    def get_supported_texts(*model_paths):
        texts = ['the circle', '红色的圆', 'собака']
        result = GroundingInferencer(*model_paths)(records_path.with_name('0.png'), texts=texts)
        return ['score' in prediction for prediction in result['predictions']]

    config_path = repository_root / 'configs/irvg/irvg_tiny_shapes.py'
    published_path = publish_model(tmp_path / 'tuned/epoch_1.pth').path
    assert get_supported_texts(checkpoint) == [True, False, False]
    scratch_path = tmp_path / 'scratch/epoch_1.pth'
    assert get_supported_texts(config_path, scratch_path) == [False, True, False]
    assert get_supported_texts(published_path) == [True, True, False]
