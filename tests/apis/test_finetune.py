"""Tests of `irvg finetune`, with a tiny random model of the starter's architecture."""

import json
import os
import shutil
import signal
import subprocess
import sys
from collections import Counter
from copy import deepcopy
from random import Random
from unittest.mock import Mock

import pytest
import torch
from mmdet.registry import MODELS
from mmengine.config import Config
from mmengine.registry import init_default_scope
from PIL import Image, ImageDraw

from irvg_mm import GroundingInferencer
from irvg_mm.apis.config import CONFIG_ROOT, load_config
from irvg_mm.apis.exporting import export_model
from irvg_mm.apis.finetune import format_summary, select_input_size
from irvg_mm.apis.finetune_data import FinetuneData, prepare_data
from irvg_mm.checkpoint.io import read_model_file
from irvg_mm.checkpoint.spec import create_spec
from irvg_mm.cli.main import main
from irvg_mm.compat import dump_config
from irvg_mm.engine import LossEarlyStoppingHook
from irvg_mm.engine.runner.loops import ClassValLoop
from irvg_mm.errors import InputError, TrainingInterruptedError
from irvg_mm.language.class_names import IS_EXHAUSTIVE_KEY, build_class_records
from irvg_mm.models.dense_heads.class_finder import RunningNorm
from irvg_mm.records import Prediction, Record, compute_metrics, read_records, write_records

BOX_SIZE = 20
BOX_TOPS = (5, 37)  # one row per class, so that boxes never overlap
BOX_LEFTS = (0, 14, 30, 42)
EARLY_STOPPING_HOOK_INDEX = 2  # in `custom_hooks` of the config template
SIGINT_EXIT_STATUS = TrainingInterruptedError.exit_status
CLASS_COLORS = {'circle': 'red', 'square': 'blue'}
DENSE_ENCODER_ARCHITECTURE = dict(
    model_type='dinov2', hidden_size=16, num_hidden_layers=1, num_attention_heads=2, patch_size=4
)


def write_dataset(
    directory, image_count, classes=tuple(CLASS_COLORS), with_objects=True, is_textured=True
):
    """Write images with one or two colored boxes, and return the path of their records."""
    directory.mkdir(exist_ok=True)
    records = []
    for index in range(image_count):
        rng = Random(f'{directory.name} {index}')
        image = Image.new('RGB', (64, 64), (index, 90, 90))
        if is_textured:  # Otherwise, images with equal boxes are near duplicates.
            image = Image.frombytes('RGB', (8, 8), rng.randbytes(8 * 8 * 3)).resize((64, 64))
        objects = {}
        present_classes = rng.sample(classes, min(1 + index % 2, len(classes)))
        for top, name in zip(BOX_TOPS, present_classes, strict=False):
            left = rng.choice(BOX_LEFTS)
            objects[name] = [(left, top, left + BOX_SIZE, top + BOX_SIZE)]
            ImageDraw.Draw(image).rectangle(objects[name][0], CLASS_COLORS[name])
        image.save(directory / f'{index}.png')
        for name in classes:
            extra = {'objects': objects} if with_objects and name == classes[0] else {}
            boxes = tuple(objects.get(name, ()))
            records.append(Record(f'{index}.png', f'the {name}', boxes, extra=extra))
    write_records(directory / 'records.jsonl', records)
    return directory / 'records.jsonl'


@pytest.fixture(scope='module')
def base_model(tmp_path_factory, tiny_starter_overrides):
    directory = tmp_path_factory.mktemp('base_model')
    config_path = CONFIG_ROOT / 'irvg_plus/irvg-plus_owlvit_siglip2_starter.py'
    config = load_config(config_path, tiny_starter_overrides)
    config.model.text_encoder.lexicon = str(write_dataset(directory, 24, is_textured=False))
    config.model.image_encoder.size, config.model.data_preprocessor.canvas = 32, 96
    config.test_dataloader.dataset.pipeline[0].size = 96
    init_default_scope('mmdet')
    torch.manual_seed(0)
    model = MODELS.build(config.model)
    model.init_weights()
    model.trained_on_absent.fill_(1)  # enables presence prediction
    contents = {'meta': {'spec': create_spec(model, config)}, 'state_dict': model.state_dict()}
    # Only a pretrained tower can be frozen and cached. The directory is never read.
    contents['meta']['spec']['model']['image_encoder']['pretrained'] = str(directory)
    torch.save(contents, directory / 'base.pth')
    return directory / 'base.pth'


def build_command(base_model, output_path, records_path=None, max_epochs=20):
    overrides = {f'architecture.{key}': value for key, value in DENSE_ENCODER_ARCHITECTURE.items()}
    overrides |= {'pretrained': None, 'size': 32}
    return [
        *('finetune', str(records_path or base_model.with_name('records.jsonl'))),
        *('--model', str(base_model), '--output', str(output_path), '--cfg-options'),
        *(f'model.image_encoder.detailer.{key}={value}' for key, value in overrides.items()),
        'model.image_encoder.size=32',
        f'train_cfg.max_epochs={max_epochs}',
    ]


@pytest.fixture(scope='module')
def finetuned_model(base_model):
    output_path, report_path = (
        base_model.with_name('custom.pth'),
        base_model.with_name('report.html'),
    )
    assert main([*build_command(base_model, output_path), '--report', str(report_path)]) == 0
    return output_path


def evaluate_model(model, records):
    predictions = map(Prediction.from_json, GroundingInferencer(model).stream(records))
    return compute_metrics(list(zip(records, predictions, strict=True)))


def test_finetune_learns_classes_and_preserves_other_predictions(
    base_model, finetuned_model, tmp_path
):
    records = list(read_records(write_dataset(tmp_path / 'new', 10, is_textured=False)))
    assert evaluate_model(base_model, records)['r_mix'] < 50
    assert evaluate_model(finetuned_model, records)['r_mix'] >= 85
    image_path, texts = tmp_path / 'new/1.png', ['the red triangle on the left', 'a dot']
    expected = GroundingInferencer(base_model)(image_path, texts=texts, top_k=2)
    assert GroundingInferencer(finetuned_model)(image_path, texts=texts, top_k=2) == expected


def test_finetune_report_compares_models_and_embeds_images(finetuned_model):
    html = finetuned_model.with_name('report.html').read_text()
    data = json.loads(html.partition('application/json">')[2].partition('</script>')[0])
    assert data['run_names'] == ['before', 'after']
    # The keys are `<run index>:<change from the first run>`.
    assert data['group_sizes']['1:fixed'] > data['group_sizes'].get('1:broken', 0)
    assert all('src' in image for image in data['images'])
    assert str(finetuned_model.parent) not in html


def test_finetune_config_works_with_train_and_test_commands(finetuned_model, tmp_path):
    config_path, work_dir = str(finetuned_model.parent / 'custom-work/config.py'), str(tmp_path)
    overrides = [f'load_from={finetuned_model}', 'train_cfg.max_epochs=1', 'log_level=ERROR']
    assert main(['train', config_path, '--work-dir', work_dir, '--cfg-options', *overrides]) == 0
    assert main(['test', config_path, f'{work_dir}/epoch_1.pth', '--work-dir', work_dir]) == 0
    assert json.loads((tmp_path / 'metrics.json').read_text())['acc'] >= 60


def test_finetune_resumes_after_sigint(base_model, tmp_path, capsys, monkeypatch):
    original_run, validated_epochs = ClassValLoop.run, []

    def run_with_interrupt(loop):
        validated_epochs.append(loop.runner.epoch)
        if validated_epochs == [1]:
            os.kill(os.getpid(), signal.SIGINT)
        return original_run(loop)

    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores SIGINT.
    monkeypatch.setattr(ClassValLoop, 'run', run_with_interrupt)
    output_path = tmp_path / 'custom.pth'
    command = build_command(base_model, output_path, max_epochs=3)
    assert main(command) == SIGINT_EXIT_STATUS
    assert 'run the same command to resume' in capsys.readouterr().err
    assert not output_path.exists()
    assert main(command) == 0
    *_, table, _, path_line = capsys.readouterr().out.split('\n\n')
    assert validated_epochs == [1, 2, 3]
    assert path_line == f'{output_path}\n'
    assert [row.split()[0] for row in table.splitlines()] == ['class', 'all', *CLASS_COLORS]


def test_finetune_stops_early_when_loss_plateaus(base_model, tmp_path, monkeypatch):
    overrides = [
        'optim_wrapper.optimizer.lr=0',
        f'custom_hooks.{EARLY_STOPPING_HOOK_INDEX}.patience=4',
    ]
    # Freeze the running statistics too, so that the loss is constant.
    monkeypatch.setattr(RunningNorm, 'train', lambda layer, _: torch.nn.Module.train(layer, False))
    assert main(build_command(base_model, tmp_path / 'custom.pth', max_epochs=6) + overrides) == 0
    assert [path.name for path in tmp_path.glob('custom-work/run_*/*.pth')] == ['epoch_4.pth']


def test_finetune_publishes_best_weights_and_thresholds_after_resume(
    base_model, tmp_path, monkeypatch
):
    original_hook, states = LossEarlyStoppingHook.after_val_epoch, {}

    def report_rising_loss(hook, runner, metrics):
        states[runner.epoch] = deepcopy(runner.model.state_dict())
        original_hook(hook, runner, {'loss': runner.epoch})
        if list(states) == [1]:
            os.kill(os.getpid(), signal.SIGINT)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    monkeypatch.setattr(LossEarlyStoppingHook, 'after_val_epoch', report_rising_loss)
    command = build_command(base_model, tmp_path / 'custom.pth', max_epochs=3)
    assert [main(command), main(command)] == [SIGINT_EXIT_STATUS, 0]
    assert not states[1]['thresholds'].equal(states[3]['thresholds'])
    published = read_model_file(tmp_path / 'custom.pth')['state_dict']
    torch.testing.assert_close(dict(published), dict(states[1]), rtol=0, atol=0)


@pytest.fixture
def get_training_config(monkeypatch):
    """Return a function that runs a command until training starts, and returns its config."""
    train = Mock(side_effect=KeyboardInterrupt)
    monkeypatch.setattr('irvg_mm.apis.finetune.train', train)

    def run_command(command):
        assert main(command) == SIGINT_EXIT_STATUS
        return train.call_args.args[0]

    return run_command


def test_finetune_trains_again_only_if_an_input_changes(base_model, tmp_path, get_training_config):
    def get_run_directory(*overrides):
        command = build_command(model_path, tmp_path / 'custom.pth', records_path)
        return get_training_config([*command, *overrides]).work_dir

    records_path = write_dataset(tmp_path / 'data', 24)
    model_path = shutil.copy(base_model, tmp_path)
    directories = [get_run_directory()]
    (tmp_path / 'data/0.png').touch()
    assert get_run_directory() == directories[0]
    directories.append(get_run_directory('optim_wrapper.optimizer.lr=0.1'))
    with Image.open(tmp_path / 'data/3.png') as image:
        image.putpixel((63, 63), (1, 2, 3))
        image.save(tmp_path / 'data/3.png')
    directories.append(get_run_directory())
    records_path.write_text(records_path.read_text().replace('25', '26', 1))  # a box's y2
    directories.append(get_run_directory())
    contents = torch.load(model_path)
    contents['state_dict']['trained_on_absent'].fill_(0)
    torch.save(contents, model_path)
    directories.append(get_run_directory())
    assert len(set(directories)) == 5


def test_finetune_rejects_concurrent_run_before_writing(base_model, tmp_path, monkeypatch, capsys):
    command = build_command(base_model, tmp_path / 'custom.pth')

    def read_files():
        return {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob('*')}

    def start_other_runs(_config):
        # The lock on the work directory excludes only other processes, such as `irvg train`.
        script = 'import fcntl; fcntl.lockf(open(".lock", "a"), fcntl.LOCK_EX | fcntl.LOCK_NB)'
        process = subprocess.run(
            [sys.executable, '-c', script], cwd=tmp_path / 'custom-work', capture_output=True
        )
        assert b'BlockingIOError' in process.stderr
        expected_files = read_files()
        for arguments in (['--seed', '1'], ['--work-dir', str(tmp_path / 'other')]):
            assert main([*command, *arguments]) == InputError.exit_status
            assert 'locked by another run' in capsys.readouterr().err
        assert read_files() == expected_files
        raise KeyboardInterrupt

    monkeypatch.setattr('irvg_mm.apis.finetune.train', start_other_runs)
    assert main(command) == SIGINT_EXIT_STATUS


@pytest.mark.parametrize(
    'text',
    [
        'a {{$HOME:b}}',
        "{{'$a:b'}}",
        '{{ fileDirname }}',
        '{{_base_.a}}',
        '\\{{{{$a:b}}}}',
        "a': 1, 'b",
    ],
)
def test_dump_config_keeps_text_literal(tmp_path, text):
    options = {'classes': [text], 'model': {'architecture': {text: text}}}
    (tmp_path / 'config.py').write_text(dump_config(Config(options)))
    assert Config.fromfile(tmp_path / 'config.py').to_dict() == options


def test_finetune_keeps_substitution_syntax_in_class_names_and_paths(
    base_model, tmp_path, monkeypatch, get_training_config
):
    name = 'square {{$size:default}}'
    monkeypatch.setitem(CLASS_COLORS, name, 'blue')
    records_path = write_dataset(tmp_path / '{{fileDirname}}', 24, ('circle', name))
    config = get_training_config(build_command(base_model, tmp_path / '{{$a:b}}.pth', records_path))
    assert name in config.model.classes
    assert config.train_dataloader.dataset.data_root == str(tmp_path / '{{$a:b}}-work')


@pytest.mark.slow
def test_finetuned_export_matches_pytorch(finetuned_model, tmp_path):
    export_directory = export_model(finetuned_model, tmp_path / 'export')
    image_path = finetuned_model.with_name('1.png')
    texts = ['the circle', 'every square', 'the small square left of the circle', 'a dot']
    expected_predictions = GroundingInferencer(finetuned_model)(image_path, texts=texts)[
        'predictions'
    ]
    actual_predictions = GroundingInferencer(export_directory)(image_path, texts=texts)[
        'predictions'
    ]
    for expected, actual in zip(expected_predictions, actual_predictions, strict=True):
        assert actual['score'] == pytest.approx(expected['score'], abs=1e-3)
        assert actual['candidate'] == pytest.approx(expected['candidate'], abs=0.1)


def test_finetune_rejects_invalid_arguments_before_writing(base_model, tmp_path, capsys):
    small_dataset = write_dataset(tmp_path / 'small', 12)
    existing_model, existing_page = tmp_path / 'existing.pth', tmp_path / 'small/page.html'
    for path in (existing_model, existing_page, tmp_path / 'small/config.py'):
        path.write_text('user data')
    valid_command = build_command(base_model, tmp_path / 'custom.pth')
    for command, message in [
        ([*valid_command, '--work-dir', str(tmp_path / 'small')], 'config.py: the file exists'),
        (build_command(base_model, tmp_path / 'custom.pth', small_dataset), '20, so label 8 more'),
        (build_command(base_model, existing_model), 'not an unchanged output'),
        (build_command(base_model, base_model), 'would overwrite an input'),
        (build_command(base_model, tmp_path / 'custom'), 'ends in .pth'),
        ([*valid_command, '--report', str(existing_page)], 'page.html: the file exists'),
        ([*valid_command, '--report', str(existing_model)], 'ends in .html'),
    ]:
        assert main(command) == InputError.exit_status
        assert message in capsys.readouterr().err
    assert sorted(path.name for path in tmp_path.iterdir()) == ['existing.pth', 'small']


def test_prepare_data_treats_classes_of_other_files_as_unlabeled(tmp_path):
    circles_path = write_dataset(tmp_path / 'circles', 12, ['circle'])
    squares_path = write_dataset(tmp_path / 'squares', 12, ['square'], with_objects=False)
    data = prepare_data([circles_path, squares_path])
    assert data.classes == ['circle', 'square']
    assert [len(records_by_image) for records_by_image in data.splits.values()] == [16, 4, 4]
    for records_by_image in data.splits.values():
        text_counts = Counter(image_records[0].text for image_records in records_by_image)
        assert text_counts['the circle'] == text_counts['the square']
        for image_records in records_by_image:
            for record in build_class_records(image_records, data.classes):
                assert record.extra[IS_EXHAUSTIVE_KEY] == bool(record.boxes)


def test_prepare_data_keeps_augmented_copies_in_one_split(tmp_path):
    original_count = 20
    records = list(read_records(write_dataset(tmp_path, 3 * original_count)))
    # Roboflow names augmented copies `<stem>_png.rf.<hash>.png`.
    copy_names = {
        f'{index}.png': f'{index % original_count}_png.rf.{index}.png'
        for index in range(3 * original_count)
    }
    for name, copy_name in copy_names.items():
        (tmp_path / name).rename(tmp_path / copy_name)
    for record in records:
        record.image = copy_names[record.image]
    write_records(tmp_path / 'records.jsonl', records)
    splits = prepare_data([tmp_path / 'records.jsonl']).splits.values()
    stems_by_split = [
        {image_records[0].image.split('.rf.')[0] for image_records in split} for split in splits
    ]
    assert list(map(len, stems_by_split)) == [12, 4, 4]


@pytest.mark.parametrize(('box_size', 'expected'), [(0.2, 576), (0.05, 736), (0.01, 960)])
def test_select_input_size_grows_for_small_objects(box_size, expected):
    box_sizes = {'a': [box_size] * 3, 'b': [0.5] * 3}
    data = FinetuneData(classes=[], splits={}, image_counts=Counter(), box_sizes=box_sizes)
    assert select_input_size(data, min_size=576) == expected


def test_format_summary_diagnoses_each_class_with_low_accuracy():
    correct_box, wrong_box = (0, 0, 9, 9), (20, 20, 29, 29)
    box_sizes = {'ant': [0.02], 'bee': [0.2], 'cat': [0.2], 'dog': [0.2]}
    splits = {'train': [[]] * 50, 'test': [[]] * 4}
    data = FinetuneData(list(box_sizes), splits, Counter(ant=50, bee=7, cat=50, dog=3), box_sizes)
    records = [Record('a.png', f'the {name}', (correct_box,)) for name in ('ant', 'bee', 'cat')]

    def make_pairs(*boxes):
        return [
            (record, Prediction(record.image, record.text, True, 0.9, box))
            for record, box in zip(records, boxes, strict=True)
        ]

    base_pairs = make_pairs(wrong_box, wrong_box, wrong_box)
    tuned_pairs = make_pairs(wrong_box, wrong_box, correct_box)
    summary = format_summary(data, 576, base_pairs, tuned_pairs)
    assert 'The result is weak: 33% of the predictions are correct, against 0% before.' in summary
    assert '"ant" is weak: its objects are too small, about 12 pixels' in summary
    assert '"bee" is weak: the class has only 7 training images' in summary
    assert '"dog" has no target in the test split: the class has only 3' in summary
    assert '"cat"' not in summary
