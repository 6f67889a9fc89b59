import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from mmengine.config import Config
from PIL import Image

from irvg_mm import GroundingInferencer
from irvg_mm.apis.browse import browse_dataset
from irvg_mm.apis.config import CONFIG_ROOT, load_config
from irvg_mm.apis.exporting import export_model
from irvg_mm.apis.publish import publish_model
from irvg_mm.apis.train import train
from irvg_mm.compat import disable_config_formatting
from irvg_mm.errors import InputError

TINY_CONFIG = 'irvg_mm::irvg/irvg_tiny_shapes.py'


@pytest.fixture(autouse=True)
def isolated_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, 'path', list(sys.path))


@pytest.fixture
def tutorial(repository_root):
    """Write the Python files of docs/extending.md, and return its shell commands."""
    page = (repository_root / 'docs/extending.md').read_text()
    for name, code in re.findall(r'`(my_\w+\.py)`.*?```python\n(.*?)```', page, re.DOTALL):
        Path(name).write_text(code)
    return '\n'.join(re.findall(r'```bash\n(.*?)```', page, re.DOTALL))


def test_tutorial_commands_run(tutorial, forkserver_context):
    Image.new('RGB', (120, 90)).save('image.png')
    *first_commands, last_command = tutorial.strip().splitlines()
    for command in first_commands:  # each in a new process, without the custom modules registered
        code = (
            f'from irvg_mm.cli.main import main; raise SystemExit(main({shlex.split(command)[1:]}))'
        )
        (process := forkserver_context.Process(target=exec, args=(code, {}))).start()
        process.join()
        assert process.exitcode == 0
    path = f'{Path(sys.executable).parent}{os.pathsep}{os.environ["PATH"]}'
    result = subprocess.run(
        ['bash', '-c', last_command],
        env=os.environ | {'PATH': path},
        capture_output=True,
        text=True,
    )
    assert (result.returncode, result.stderr) == (0, '')
    assert re.search(r'"the red circle": .* score ', result.stdout)
    trained = Path('work_dirs/my_config/my_config.py').read_text()
    assert 'GatedNeck' in trained and 'MobileNetV2' in trained


@pytest.mark.parametrize(
    ('name', 'model_type'), [('my_dinov2', 'dinov2'), ('my_siglip2', 'siglip')]
)
def test_tutorial_towers_train_publish_predict_and_export(
    tutorial, save_tiny_hub_model, name, model_type
):
    config = load_config(f'{name}.py', {'log_level': 'WARNING'})
    directory = save_tiny_hub_model(model_type)
    disable_config_formatting(config)
    shutil.copytree(directory, 'tower')
    for tower in (config.model.image_encoder, config.model.text_encoder):
        tower.pretrained = tower.pretrained and 'tower'
    config.model.image_encoder.size = 48
    config.model.neck.num_stages = config.model.decoder.num_stages = 1
    config.train_dataloader.dataset.num_scenes = 8
    model = train(config).model
    (visualization,) = browse_dataset(config, Path('visualizations'), split='val', count=1)
    assert visualization.is_file()
    shutil.rmtree('tower')
    assert all(parameter.isfinite().all() for parameter in model.parameters())

    def predict_array(path):
        image = np.random.default_rng(0).integers(0, 256, (60, 90, 3), dtype=np.uint8)
        inferencer = GroundingInferencer(path)
        predictions = inferencer(image, texts=['the red circle', 'dot'])['predictions']
        return np.array(
            [[*prediction['candidate'], prediction['score']] for prediction in predictions]
        )

    trained = f'work_dirs/{name}/epoch_1.pth'
    published = publish_model(trained, 'published/model.pth').path
    np.testing.assert_array_equal(predict_array(published), predict_array(trained))
    exported = export_model(published, 'exported')
    np.testing.assert_allclose(predict_array(exported), predict_array(trained), atol=0.02)


def test_tutorial_losses_train(tutorial, make_tiny_config):
    config = make_tiny_config('work', **{'train_cfg.max_epochs': 1})
    config.model = load_config('my_losses.py').model
    assert all(parameter.isfinite().all() for parameter in train(config).model.parameters())


def test_tutorial_backbone_is_frozen_while_neck_trains(tutorial, make_tiny_config, build_model):
    tower = load_config('my_backbone.py').model.image_encoder
    tower.backbone.update(depth=18, base_channels=4, norm_eval=False)
    tower.neck.update(out_channels=8, norm_cfg=dict(type='BN'))
    tower.embed_dims = 64
    initial_backbone = (
        build_model(image_encoder=dict(tower, _delete_=True)).towers['image'].backbone
    )
    torch.save(initial_backbone.state_dict(), 'resnet50.pth')
    hooks = [dict(type='FreezeTowersHook', epochs=None, towers=['image'])]
    config = make_tiny_config('work', custom_hooks=hooks, **{'train_cfg.max_epochs': 1})
    config.model.image_encoder = tower
    trained_tower = train(config).model.towers['image']
    torch.testing.assert_close(trained_tower.backbone.state_dict(), initial_backbone.state_dict())
    assert all(parameter.requires_grad for parameter in trained_tower.neck.parameters())
    assert trained_tower.neck.fpn_convs[0].bn.num_batches_tracked == 3


def test_explicit_in_channels_is_validated(tutorial, build_model):
    tower = load_config('my_config.py').model.image_encoder.backbone

    def build_with_width(width):
        return build_model(
            image_encoder=dict(backbone=dict(tower, _delete_=True), in_channels=width)
        )

    assert build_with_width(48).towers['image'].projection.in_channels == 48
    with pytest.raises(InputError, match='in_channels is 64, but the outputs have 48 channels'):
        build_with_width(64)


def test_tutorial_config_with_mmdetection_bases_trains(tutorial, make_tiny_config):
    config, tiny_config = load_config('my_1x.py', {'train_cfg.max_epochs': 1}), make_tiny_config()
    for key in ('model', 'train_dataloader', 'val_dataloader', 'log_level'):
        config[key] = tiny_config[key]
    runner = train(config)
    assert runner.iter == 3 and type(runner.train_loop).__name__ == 'GroundingTrainLoop'
    assert Path('work_dirs/my_1x/best_r_mix_epoch_1.pth').is_file()


@pytest.mark.parametrize(
    'name', ['irvg_tiny_shapes', 'irvg_r101_bert_no-mrcs_1xb16-90e_refcocog-umd']
)
def test_config_loads_equally_by_path_name_and_inheritance(name):
    Path('user_config.py').write_text(f"_base_ = 'irvg_mm::irvg/{name}.py'")
    expected = load_config(CONFIG_ROOT / f'irvg/{name}.py').to_dict()
    assert load_config(f'irvg_mm::irvg/{name}.py').to_dict() == expected
    assert Config.fromfile('user_config.py').to_dict() == expected


def test_mmdetection_bases_keep_scope():
    Path('user_config.py').write_text("_base_ = 'mmdet::_base_/schedules/schedule_1x.py'")
    assert Config.fromfile('user_config.py').train_cfg._scope_ == 'mmdet'


def test_packages_are_found_without_pkg_resources(monkeypatch):
    monkeypatch.setitem(sys.modules, 'pkg_resources', None)
    Path('team_configs').mkdir()
    Path('team_configs/base.py').write_text('epochs = 12')
    sys.path.append(str(Path.cwd()))
    Path('user_config.py').write_text(
        'from mmengine.config import read_base\nwith read_base(): from team_configs.base import *'
    )
    assert Config.fromfile('user_config.py').epochs == 12
    Path('user_config.py').write_text("_base_ = 'mmpose::a/b.py'")
    with pytest.raises(InputError, match='mmpose is not installed'):
        load_config('user_config.py')


@pytest.mark.parametrize('location', ['experiments', '.'])
def test_custom_imports_load_user_module_and_keep_builtins(location):
    Path('experiments').mkdir()
    Path(location, 'user_module.py').write_text(f'LOCATION = {location!r}')
    Path('experiments/user_config.py').write_text(
        f"_base_ = '{TINY_CONFIG}'\ncustom_imports = dict(imports='user_module')"
    )
    imports = load_config('experiments/user_config.py').custom_imports.imports
    assert location == sys.modules.pop('user_module').LOCATION
    assert imports == [*load_config(TINY_CONFIG).custom_imports.imports, 'user_module']


@pytest.mark.parametrize(
    ('text', 'expected_message'),
    [
        ("_base_ = 'irvg_mm::irvg/typo.py'", 'irvg_mm::irvg/typo.py: no such config file'),
        ("custom_imports = dict(imports=['typo'])", "user_config.py: .*No module named 'typo'"),
        ("custom_imports = ['typo']", 'user_config.py: .*must look like'),
    ],
)
def test_load_config_reports_errors(text, expected_message):
    Path('user_config.py').write_text(text)
    with pytest.raises(InputError, match=expected_message):
        load_config('user_config.py')


@pytest.mark.parametrize('gpu_count', [1, 4, 8])
def test_total_batch_size_matches_paper(gpu_count):
    (path,) = CONFIG_ROOT.glob(f'irvg/irvg_r101_bert_{gpu_count}xb*_refcocog-umd.py')
    assert gpu_count * load_config(path).train_dataloader.batch_size == 16
