import subprocess
import sys
from pathlib import Path

import pytest

from irvg_mm.cli.main import main
from irvg_mm.converters.formats import FORMATS

HEADER = 'image,text,x1,y1,x2,y2\n'


@pytest.fixture(autouse=True)
def input_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path('a.csv').write_text(HEADER + 'a.jpg,a tuba,,,,\n')
    Path('out.jsonl').write_text('old')


@pytest.mark.parametrize('name', FORMATS)
@pytest.mark.parametrize('content', [b'', b'[]', b'{"a": 1}', b'[[1], 2]', b'\x80\xff\x00'])
def test_convert_reports_wrong_format_in_one_line(name, content, capsys):
    Path('unc_val.x').write_bytes(content)
    assert main(['convert', name, 'unc_val.x', '--output', 'out.jsonl']) == 2
    assert len(capsys.readouterr().err.splitlines()) == 1
    assert Path('out.jsonl').read_text() == 'old'


@pytest.mark.parametrize(
    ('argv', 'message'),
    [
        ('csv a.csv --output ./a.csv', 'would overwrite an input'),
        ('csv b.csv --output out.jsonl', 'b.csv: no such file'),
        ('csv a.csv --output .', 'path is a directory'),
        ('csv a.csv --output out.jsonl --dataset unc', '--dataset is for transvg, not csv'),
    ],
)
def test_convert_rejects_invalid_arguments(argv, message, capsys):
    assert main(['convert', *argv.split()]) == 2
    assert message in capsys.readouterr().err


def test_converters_do_not_import_torch(repository_root, monkeypatch):
    monkeypatch.setenv('PYTHONPATH', str(repository_root))
    code = (
        'import sys, pycocotools.coco; from irvg_mm.cli.main import main;'
        'from irvg_mm.converters.formats import FORMATS;'
        '[entry.load_converter() for entry in FORMATS.values()];'
        "sys.exit(main('convert csv a.csv --output new.jsonl'.split()) or 'torch' in sys.modules)"
    )
    result = subprocess.run([sys.executable, '-c', code], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert '1 with an absent target' in result.stdout
