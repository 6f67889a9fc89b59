"""Copies configs, tools and the model index into `irvg_mm/.mim`, where OpenMMLab looks for them."""

import shutil
from pathlib import Path
from typing import override

from setuptools import setup
from setuptools.command.build_py import build_py


class BuildWithConfigs(build_py):
    """Adds the `.mim` directory to a wheel."""

    @override
    def run(self) -> None:
        super().run()
        if self.editable_mode:  # an editable install reads the repository
            return
        target = Path(self.build_lib, 'irvg_mm', '.mim')
        shutil.rmtree(target, ignore_errors=True)  # left by a previous build
        for name in ('configs', 'tools'):
            shutil.copytree(name, target / name, ignore=shutil.ignore_patterns('__pycache__'))
        shutil.copy('model-index.yml', target)
        for script in target.glob('tools/**/*.sh'):
            script.chmod(0o755)  # zip archives drop the executable bit


setup(cmdclass={'build_py': BuildWithConfigs})
