import os
import shutil
import subprocess
import sys
import tarfile
import zipfile

import pytest

pytestmark = pytest.mark.integration

ROOT_FILES = [
    'setup.py',
    'setup.cfg',
    'pyproject.toml',
    'MANIFEST.in',
    'README.md',
    'model-index.yml',
]
TINY_CONFIG = 'irvg_mm::irvg/irvg_tiny_shapes.py'


def run_python(*arguments, cwd, path=''):
    environment = os.environ | {'PYTHONPATH': str(path)}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)


def build_distribution(kind, source, output):
    code = f'from setuptools import build_meta; build_meta.build_{kind}({str(output)!r})'
    result = run_python('-c', code, cwd=source)
    assert result.returncode == 0, result.stderr
    (distribution,) = output.iterdir()
    return distribution


@pytest.fixture(scope='module')
def wheel(repository_root, tmp_path_factory):
    """The wheel, built from the sdist so that a file missing from either is detected."""
    directory = tmp_path_factory.mktemp('packaging')
    for name in ('irvg_mm', 'configs', 'tools'):
        shutil.copytree(repository_root / name, directory / 'source' / name)
    for name in ROOT_FILES:
        shutil.copy(repository_root / name, directory / 'source')
    (directory / 'source/configs/irvg/weights.any').write_bytes(b'\0')
    with tarfile.open(
        build_distribution('sdist', directory / 'source', directory / 'sdist')
    ) as sdist:
        assert not any(member.issym() for member in sdist)
        shutil.unpack_archive(sdist.name, directory / 'unpacked')
    (source,) = (directory / 'unpacked').iterdir()
    with zipfile.ZipFile(build_distribution('wheel', source, directory / 'wheel')) as archive:
        yield archive


def test_wheel_contains_configs_tools_and_model_index(wheel, repository_root):
    files = [*repository_root.glob('configs/**/*.*'), *repository_root.glob('tools/**/*.*')]
    expected = {str(file.relative_to(repository_root)) for file in files if file.suffix != '.pyc'}
    expected |= {'model-index.yml', 'configs/irvg/weights.any'}
    packaged = {name.partition('irvg_mm/.mim/')[2] for name in wheel.namelist()} - {''}
    assert packaged == expected
    for script in ('dist_train', 'dist_test', 'slurm_train', 'slurm_test'):
        assert wheel.getinfo(f'irvg_mm/.mim/tools/{script}.sh').external_attr >> 16 & 0o111


def test_wheel_trains_inherited_config(wheel, tmp_path):
    site = tmp_path / 'site'
    wheel.extractall(site)
    with (site / 'irvg_mm/.mim/configs/irvg/irvg_tiny_shapes.py').open('a') as config:
        config.write("work_dir = 'from_the_wheel'\n")
    (tmp_path / 'user_config.py').write_text(
        f"_base_ = '{TINY_CONFIG}'\ntrain_cfg = dict(max_epochs=1)\n"
    )
    overrides = [f'{split}_dataloader.dataset.num_scenes=2' for split in ('train', 'val')]
    script = site / 'irvg_mm/.mim/tools/train.py'
    result = run_python(
        script, 'user_config.py', '--cfg-options', *overrides, cwd=tmp_path, path=site
    )
    assert result.returncode == 0, result.stderr[-2000:]
    assert (tmp_path / 'from_the_wheel/epoch_1.pth').is_file()


@pytest.mark.parametrize(
    'command',
    [['train', TINY_CONFIG], ['demo'], ['predict', 'cv2.py', 'a dog', '--model', 'cv2.py']],
)
def test_missing_libgl_reports_one_line(command, tmp_path):
    (tmp_path / 'cv2.py').write_text("raise ImportError('libGL.so.1: cannot open shared object')")
    result = run_python('-m', 'irvg_mm', *command, cwd=tmp_path, path=tmp_path)
    (line,) = result.stderr.splitlines()
    assert result.returncode == 1 and 'libGL.so.1' in line and 'opencv-python-headless' in line
