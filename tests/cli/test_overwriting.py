"""Check the overwrite rule for every output argument of every command."""

import json
import re
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

from irvg_mm.apis import ablation, exporting
from irvg_mm.cli.main import COMMANDS, build_command_parser, main

RECORD_INPUTS = ('records.jsonl', '0.png')
SCORE_INPUTS = (*RECORD_INPUTS, 'predictions.jsonl')
TEST_INPUTS = (*RECORD_INPUTS, 'config.py', 'base.py', 'model.pth')


class Case(NamedTuple):
    """A command line, its output `argument`, one file that it writes, and those that it reads."""

    argument: str
    command_line: str
    output_path: str
    input_paths: tuple[str, ...] = ()


PREDICT = 'predict --input records.jsonl --model model.pth'
PREDICT_ONE = 'predict 0.png a --model model.pth'
TEST = 'test config.py model.pth'
BROWSE = 'browse config.py --split test --count 1'
ROBUST = 'robust records.jsonl --mode edit'
PUBLISH = 'publish model.pth out/published.pth --test records.jsonl --notes notes.md'
SCORE = 'score records.jsonl predictions.jsonl'
COMPARE = 'compare records.jsonl predictions.jsonl records.jsonl'
CASES = [
    Case('report', f'{SCORE} --report out/a.html', 'out/a.html', SCORE_INPUTS),
    Case('report', f'{COMPARE} --report out/a.html', 'out/a.html', SCORE_INPUTS),
    Case('output', f'{COMPARE} --output out/a.csv', 'out/a.csv', SCORE_INPUTS),
    Case('report', f'{TEST} --report out/a.html', 'out/a.html', ('0.png',)),
    Case('output', 'convert csv labels.csv --output out/a', 'out/a', ('labels.csv', '0.png')),
    Case('output', 'convert coco boxes.json --output out/a', 'out/a', ('boxes.json', '0.png')),
    Case('output_dir', 'split records.jsonl --output-dir out', 'out/test.jsonl', RECORD_INPUTS),
    Case('output', f'{ROBUST} --output out/a', 'out/a', RECORD_INPUTS),
    Case('export_review', f'{ROBUST} --export-review out/a.csv', 'out/a.csv', RECORD_INPUTS),
    Case('output', f'{PREDICT} --output out/a', 'out/a', (*RECORD_INPUTS, 'model.pth')),
    Case('output', f'{PREDICT} --output out/a.csv', 'out/a.csv', RECORD_INPUTS),
    Case('output', 'predict . a --model model.pth --output out/a', 'out/a', ('0.png',)),
    Case('out_dir', f'{PREDICT} --out-dir out', 'out/0012_3_the-white-triangle.jpg', RECORD_INPUTS),
    Case('out_dir', f'{PREDICT_ONE} --out-dir out', 'out/0001_0_a.jpg', ('0.png',)),
    Case('out', f'{TEST} --out out/a', 'out/a', (*TEST_INPUTS, 'train.jsonl')),
    Case('show_dir', f'{TEST} --show-dir out', 'out/0002_0_the-red-square.jpg', TEST_INPUTS),
    Case('work_dir', f'{TEST} --work-dir out', 'out/metrics.json', TEST_INPUTS),
    Case('work_dir', 'train config.py --work-dir out', 'out/config.py'),
    Case('out_dir', f'{BROWSE} --out-dir out', 'out/0001_0_the-red-circle.jpg', RECORD_INPUTS),
    Case('output', PUBLISH, 'out/published.md', (*RECORD_INPUTS, 'notes.md', 'model.pth')),
    Case('output', PUBLISH, 'out/metafile.yml', ('notes.md',)),
    Case('output_dir', 'export model.pth out', 'out/export.json', ('model.pth',)),
    Case('output_dir', 'export model.pth out', 'out/image.onnx'),
    Case('work_dir', 'demo --work-dir out', 'out/report.html'),
    Case('work_dir', 'demo --work-dir out', 'out/model.pth'),
    Case('work_dir', 'demo --work-dir out', 'out/scenes/test.jsonl'),
    Case('work_dir', 'ablate --work-dir out --seeds 1', 'out/variant_1_seed_0/metrics.json'),
]
# These need a model with the starter's architecture: see tests/apis/test_finetune.py.
OUTPUTS_TESTED_ELSEWHERE = {'finetune': {'output', 'report', 'work_dir'}}
# String arguments that are not output paths.
NON_OUTPUT_ARGUMENTS = {
    *('records', 'predictions', 'source', 'instances', 'reviewed', 'image_root', 'input', 'test'),
    *('config', 'cfg_options', 'checkpoint', 'model', 'resume', 'notes', 'imports', 'device'),
    *('positionals', 'texts', 'split', 'dataset', 'encoding', 'partly_labelled', 'names'),
    *('group_key', 'by', 'host'),
}


def snapshot_files():
    """Return the contents of all files, except the timestamped log directories."""
    files = (path for path in Path().rglob('*') if not re.search(r'/\d{8}_\d{6}/', str(path)))
    return {path: path.read_bytes() for path in files if path.is_file()}


@pytest.fixture
def workspace(records_path, checkpoint, make_tiny_config, monkeypatch):
    monkeypatch.chdir(records_path.parent)
    shutil.copy(checkpoint, 'model.pth')
    shutil.copy('records.jsonl', 'train.jsonl')
    shutil.copy('records.jsonl', 'predictions.jsonl')
    Path('notes.md').write_text('# Notes\n')
    Path('labels.csv').write_text('image,text,x1,y1,x2,y2\n0.png,a cup,1,2,30,40\n')
    coco_document = {
        'images': [{'id': 1, 'file_name': '0.png'}],
        'categories': [{'id': 1, 'name': 'cup'}],
        'annotations': [{'image_id': 1, 'category_id': 1, 'bbox': [5, 20, 40, 70]}],
    }
    Path('boxes.json').write_text(json.dumps(coco_document))
    overrides = {'train_cfg.max_epochs': 1, 'train_dataloader.dataset.num_scenes': 2}
    config = make_tiny_config('work', **overrides)
    dataset = dict(type='GroundingDataset', pipeline=config.test_dataloader.dataset.pipeline)
    config.train_dataloader.dataset = dict(dataset, ann_file='train.jsonl', indices=2)
    config.test_dataloader.dataset = dict(dataset, ann_file='records.jsonl', test_mode=True)
    config.dump('base.py')
    Path('config.py').write_text("_base_ = './base.py'\n")

    # Stub or shorten the slow commands.
    monkeypatch.setattr(
        exporting, 'trace_model', lambda *_: {'image.onnx': b'1', 'expression.onnx': b'2'}
    )
    for name in ('ExportedModel', 'check_export'):
        monkeypatch.setattr(exporting, name, lambda *_, **__: None)
    demo_config_path = Path('demo.py').absolute()
    make_tiny_config(**overrides).dump(demo_config_path)
    monkeypatch.setattr('irvg_mm.cli.demo._DEMO_CONFIG', demo_config_path)
    monkeypatch.setattr(ablation, 'load_variant_config', lambda *_: make_tiny_config(**overrides))
    monkeypatch.setattr(ablation, 'get_results_directory', lambda work_dir, _: work_dir)
    monkeypatch.setattr(ablation, 'VARIANTS', {'only': {}})
    monkeypatch.setattr(ablation, 'ProcessPoolExecutor', lambda *_, **__: ThreadPoolExecutor(1))
    monkeypatch.setattr(torch, 'set_num_threads', lambda _: None)
    monkeypatch.setattr('mmengine.config.Config.pretty_text', property(format_config_plainly))


def format_config_plainly(config):
    """Replace `Config.pretty_text`, which takes longer than the commands under test."""
    return ''.join(f'{key} = {value!r}\n' for key, value in config.to_dict().items())


@pytest.mark.parametrize(
    'case', CASES, ids=lambda case: f'{case.command_line.split()[0]} {case.output_path}'
)
def test_command_overwrites_only_its_unmodified_output(case, workspace, capfd):
    def run_expecting_error(*flags):
        before = snapshot_files()
        capfd.readouterr()
        assert main([*case.command_line.split(), *flags]) == 2
        assert snapshot_files() == before
        return capfd.readouterr().err.splitlines()[-1]

    target = Path(case.output_path)
    target.parent.mkdir(parents=True)
    for name in case.input_paths:
        target.symlink_to(Path(name).absolute())
        assert 'would overwrite an input' in run_expecting_error('--overwrite')
        target.unlink()

    target.write_text('# user content\n')
    assert '--overwrite' in run_expecting_error()
    assert main([*case.command_line.split(), '--overwrite']) == 0
    assert b'user content' not in target.read_bytes()
    assert main(case.command_line.split()) == 0

    target.write_bytes(target.read_bytes() + (b'# an edit\n' if target.suffix == '.yml' else b'\n'))
    assert '--overwrite' in run_expecting_error()


@pytest.mark.parametrize('command', COMMANDS)
def test_cases_cover_every_output_argument(command):
    actions = build_command_parser(command)._actions
    string_arguments = {
        a.dest for a in actions if a.type in (None, Path) and a.nargs != 0 and not a.choices
    }
    output_arguments = {case.argument for case in CASES if case.command_line.split()[0] == command}
    output_arguments |= OUTPUTS_TESTED_ELSEWHERE.get(command, set())
    assert string_arguments - NON_OUTPUT_ARGUMENTS == output_arguments
    assert any(action.dest == 'overwrite' for action in actions) == bool(output_arguments)


def test_output_of_another_command_is_not_overwritten(workspace):
    assert main(['convert', 'csv', 'labels.csv', '--output', 'out/train.jsonl']) == 0
    assert main(['split', 'records.jsonl', '--output-dir', 'out']) == 2
    assert len(Path('out/train.jsonl').read_text().splitlines()) == 1


def test_empty_file_is_overwritten(workspace):
    Path('made-by-mktemp').touch()
    assert main(['convert', 'csv', 'labels.csv', '--output', 'made-by-mktemp']) == 0
    assert json.loads(Path('made-by-mktemp').read_text())['text'] == 'a cup'


def test_export_keeps_other_files_in_directory(workspace):
    before = snapshot_files()
    assert main(['export', 'model.pth', '.']) == 2
    assert main(['export', 'model.pth', '.', '--overwrite']) == 0
    assert snapshot_files().items() > before.items()
    assert {path.name for path in snapshot_files().keys() - before} == {
        'export.json',
        'image.onnx',
        'expression.onnx',
    }


def test_publish_rejects_model_file_as_output(workspace, capfd):
    shutil.copy('model.pth', 'other.pth')
    assert main(['publish', 'model.pth', 'other.pth']) == 2
    assert 'both models' in capfd.readouterr().err


def test_publish_names_output_after_zoo_model(workspace, checkpoint, monkeypatch):
    entry = {'Name': 'tiny', 'Weights': str(checkpoint)}
    monkeypatch.setattr('irvg_mm.apis.model_zoo.iter_zoo_entries', lambda: [entry])
    assert main(['publish', 'tiny']) == 0
    assert len(list(Path().glob('tiny-*.pth'))) == 1 and Path('tiny.md').is_file()


@pytest.mark.parametrize('output', ['p.jsonl', 'p.csv'])
def test_predict_keeps_output_if_nothing_is_predicted(workspace, output, capfd):
    argv = [*PREDICT.split(), '--output', output]
    assert main(argv) == 0
    before = snapshot_files()
    assert main([*argv, '--image-root', 'mistyped']) == 2
    assert snapshot_files() == before and f'{output} is unchanged' in capfd.readouterr().err


def test_predict_keeps_visualizations_of_other_images_with_same_name(workspace):
    for index, directory in enumerate(('d1', 'd2')):
        Path(directory).mkdir()
        shutil.copy(f'{index}.png', f'{directory}/1.png')
    for directory in ('d1', 'd2') * 2:
        assert main(f'predict {directory}/1.png a --model model.pth --out-dir out'.split()) == 0
    assert len({path.read_bytes() for path in Path('out').iterdir()}) == 2
    assert len(list(Path('out').iterdir())) == 2


def test_sigterm_removes_temporary_files(workspace, monkeypatch):
    def terminate(_):
        assert signal.getsignal(signal.SIGTERM) is not signal.SIG_DFL and list(
            Path().glob('.*.tmp')
        )
        signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr('irvg_mm.utils.fileio._fsync', terminate)
    before = snapshot_files()
    with pytest.raises(SystemExit, match='143'):
        main(['convert', 'csv', 'labels.csv', '--output', 'out.jsonl'])
    assert snapshot_files() == before
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
