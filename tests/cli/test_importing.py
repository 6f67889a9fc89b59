import sys
from pathlib import Path

import pytest

from irvg_mm.cli.importing import import_user_module
from irvg_mm.errors import InputError


@pytest.fixture(autouse=True)
def isolated_imports(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, 'path', sys.path.copy())
    yield
    for name, module in list(sys.modules.items()):
        if str(vars(module).get('__file__') if module else '').startswith(str(tmp_path)):
            del sys.modules[name]


@pytest.mark.parametrize(
    ('file', 'names'),
    [
        ('custom.py', ['./custom.py', 'custom.py', 'custom']),
        ('parts/my-neck.v2.py', ['parts/my-neck.v2.py'] * 2),
        ('json.py', ['json.py'] * 2),
        ('parts/__init__.py', ['parts/', 'parts/__init__.py', 'parts']),
    ],
)
def test_import_user_module_runs_file_once_under_all_names(file, names, capsys):
    Path(file).parent.mkdir(exist_ok=True)
    Path(file).write_text('print("ran")')
    for name in names:
        import_user_module(name)
    assert capsys.readouterr().out == 'ran\n' and hasattr(sys.modules['json'], 'loads')


@pytest.mark.parametrize(
    ('name', 'code', 'expected_message'),
    [
        ('missing.py', '', 'no such Python file'),
        ('.custom', '', 'relative import'),
        ('custom.py', 'def (', 'SyntaxError'),
        ('custom', 'raise SystemExit(0)', 'SystemExit'),
        (
            'custom',
            'import mmengine\nR = mmengine.Registry("r")\n' + 'R.register_module(module=int)\n' * 2,
            'already registered',
        ),
    ],
)
def test_import_user_module_reports_failure_reason(name, code, expected_message):
    Path('custom.py').write_text(code)
    with pytest.raises(InputError, match=f'--import {name}: .*{expected_message}'):
        import_user_module(name)
