from mmengine.registry import DefaultScope

from irvg_mm.engine.runner.dataloader import ModelInputSpec, build_dataloader


def test_dataloader_warns_once_about_upsampling(make_tiny_config, monkeypatch):
    messages, config = [], make_tiny_config()
    monkeypatch.setattr('irvg_mm.engine.runner.dataloader.log_warning', messages.append)
    for input_size in (None, 96, 104, 104):
        with DefaultScope.overwrite_default_scope('mmdet'):
            spec = ModelInputSpec(decode_size=None, is_multi_target=False, input_size=input_size)
            build_dataloader(config.val_dataloader, spec)
    [message] = messages
    assert 'input size 104' in message and 'most 96' in message and 'image_encoder.size' in message
