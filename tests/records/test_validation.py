import pytest
from PIL import Image

from irvg_mm.records import near_duplicates, write_jsonl
from irvg_mm.records.validation import ProblemType, validate_files


@pytest.fixture(autouse=True)
def image_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Image.new('RGB', (100, 80)).save('a.png')
    (tmp_path / 'truncated.png').write_bytes((tmp_path / 'a.png').read_bytes()[:50])


def make_line(text, *boxes, image='a.png', **extra):
    return {'image': image, 'text': text, 'boxes': list(boxes), **extra}


def find_problem_locations(*files, **options):
    """Write the (name, lines) `files`, and return the problem locations by type."""
    for name, lines in files:
        write_jsonl(name, lines)
    problems = validate_files([name for name, _ in files], **options).problems
    return {
        problem_type: sorted(p.message.split(': ')[0] for p in items)
        for problem_type, items in problems.items()
    }


def test_validate_files_finds_all_problems_and_decodes_each_image_once(monkeypatch):
    opened_paths, decode_image = [], near_duplicates.decode_image
    monkeypatch.setattr(
        near_duplicates,
        'decode_image',
        lambda path, size: opened_paths.append(path) or decode_image(path, size),
    )
    valid_box = [50, 40, 102, 80]
    lines = [
        make_line('gong', valid_box),
        make_line('Gong.', valid_box, image='./a.png'),
        make_line('gong', [1, 1, 9, 9]),
        make_line('gong'),
        make_line('harp', [0.1, 0.1, 0.5, 0.5]),
        make_line('tuba', [50, 40, 150, 80]),
        make_line('drum', [0, 0, 150, 150], width=200, height=160),
        make_line('bell', [60, 60, 9, 9], image='missing.png'),
        make_line('bell', valid_box, image='truncated.png'),
        make_line('', valid_box),
        make_line('flutes', valid_box, [1, 1, 9, 9]),
    ]
    assert find_problem_locations(('r', lines)) == {
        ProblemType.DUPLICATE: ['r:2'],
        ProblemType.AMBIGUOUS_TEXT: ['r:3'],
        ProblemType.CONTRADICTION: ['r:4'],
        ProblemType.NORMALIZED_BOX: ['r:5'],
        ProblemType.OUT_OF_BOUNDS_BOX: ['r:6'],
        ProblemType.SIZE_MISMATCH: ['r:7'],
        ProblemType.XYWH_BOX: ['r:8'],
        ProblemType.UNREADABLE_IMAGE: ['r:8', 'r:9'],
        ProblemType.INVALID_LINE: ['r:10'],
    }
    assert len(opened_paths) == 3


def test_validate_files_detects_xywh_file():
    some_inverted = [make_line(f'{x}', [x, 5, 30, 30]) for x in range(0, 70, 10) if x != 30]
    assert find_problem_locations(('r', some_inverted))[ProblemType.XYWH_FILE] == ['r']
    none_inverted = [make_line(f'{x}', [x, 5, 60, 60]) for x in range(12)]
    assert find_problem_locations(('r', none_inverted)) == {ProblemType.SUSPECTED_XYWH_FILE: ['r']}
    assert find_problem_locations(('r', [*none_inverted, make_line('far', [60, 5, 90, 60])])) == {}


def test_validate_files_matches_missing_images_by_name_and_existing_by_path():
    first = ('x/r', [make_line('gong', image='COCO_train2014_000000000025.jpg')])
    second = ('y/r', [make_line('harp', image='000000000025.jpg')])
    assert find_problem_locations(first, second, open_images=False) == {
        ProblemType.SHARED_IMAGE: ['y/r:1']
    }
    for directory, color in (('x', 'red'), ('y', 'blue')):
        Image.new('RGB', (9, 9), color).save(f'{directory}/a.png')
    assert find_problem_locations(('x/r', [make_line('gong')]), ('y/r', [make_line('gong')])) == {}
    assert find_problem_locations(
        ('x/r', [make_line('gong')]), ('y/r', [make_line('gong')]), image_root='.'
    ) == {ProblemType.SHARED_IMAGE: ['y/r:1']}


def test_validate_files_compares_stated_sizes_without_images():
    lines = [make_line('gong', width=9, height=9), make_line('harp', width=9, height=8)]
    assert find_problem_locations(('r', lines), open_images=False) == {
        ProblemType.SIZE_MISMATCH: ['r:2']
    }


def test_validate_files_continues_after_missing_or_empty_file():
    write_jsonl('empty', [])
    write_jsonl('r', [make_line('gong', kind='swap')])
    report = validate_files(['missing', 'empty', 'r'])
    assert [problem.source for problem in report.get_errors()] == ['missing', 'empty']
    assert (
        str(report.statistics['r']) == '1 records on 1 images; 0 with a target, 1 absent (1 swap)'
    )


def test_validate_files_accepts_real_data(real_data_root):
    files = [real_data_root / 'photos' / name for name in ('train.jsonl', 'val.jsonl')]
    assert validate_files(files).get_errors() == []


def test_validate_files_reports_spreadsheet_once(tmp_path):
    (tmp_path / 'r.csv').write_text('image,text\na.png,gong\n')
    [problem] = validate_files(['r.csv']).get_errors()
    assert 'irvg convert csv' in problem.message
