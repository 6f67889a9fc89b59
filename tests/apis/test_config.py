import json
from pathlib import Path

from mmengine.config import Config
from PIL import Image

from irvg_mm.apis.config import iter_config_inputs, load_config
from irvg_mm.utils.fileio import OutputFile


def test_config_inputs_include_other_splits_only_if_an_output_is_an_image(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for split in ('train', 'test'):
        Path(f'{split}.jsonl').write_text(json.dumps(dict(image=f'{split}.png', text='a')))
    Image.new('RGB', (2, 2)).save('train.png')
    Path('link').symlink_to('train.png')
    Path('metrics.json').write_text('{}')
    config = Config(
        dict(
            train_dataloader=dict(dataset=dict(datasets=[dict(ann_file='train.jsonl')])),
            test_dataloader=dict(dataset=dict(ann_file='test.jsonl')),
        )
    )

    def list_input_images(*names):
        outputs = [
            OutputFile(Path(name), is_replaceable=lambda path: True) for name in names
        ] or None
        return {
            Path(path).stem
            for path in iter_config_inputs(config, 'test', outputs)
            if '.png' in str(path)
        }

    assert list_input_images() == list_input_images('metrics.json', 'link') == {'train', 'test'}
    assert list_input_images('metrics.json', 'new.png') == {'test'}


def test_load_config_updates_renamed_hook_in_saved_config(tmp_path):
    (tmp_path / 'saved.py').write_text("custom_hooks = [dict(type='SettlingHook', patience=9)]")
    expected = [dict(type='LossEarlyStoppingHook', patience=9)]
    assert load_config(tmp_path / 'saved.py').custom_hooks == expected
