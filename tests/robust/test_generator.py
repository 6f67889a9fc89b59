import random
from pathlib import Path

import pytest

from irvg_mm.generation.predicates import FAMILIES
from irvg_mm.language import flip_expression
from irvg_mm.language.expression_index import ExpressionIndex, normalize_text
from irvg_mm.records import Record
from irvg_mm.records.record_table import RecordTable
from irvg_mm.robust.generator import FALSE_ALARM_MODES, FalseAlarmGenerator

BOX, OTHER_BOX = ((0, 0, 5, 5),), ((5, 5, 9, 9),)
OPEN, CLOSED = 'the puppet with its mouth open', 'the puppet with its mouth closed'


def sample_texts(*records, mode):
    """Return the possible false alarm texts for the first of `records`."""
    generator = FalseAlarmGenerator(RecordTable(records))
    false_alarms = (generator.sample(0, [mode], random.Random(seed)) for seed in range(20))
    return {record.text for record in false_alarms if record}


def sample_texts_given_record(record, mode):
    return sample_texts(Record('a.png', OPEN, BOX), record, Record('b.png', CLOSED, BOX), mode=mode)


@pytest.mark.parametrize('mode', FALSE_ALARM_MODES)
@pytest.mark.parametrize(
    'true_text',
    [
        CLOSED,
        'A PUPPET  with its mouth closed!',
        'puppet, with its mouth_closed',
        'pup-pet with its mouthclosed',
        '\uff50uppet with its mouth closed',
        'the left puppet, its mouth closed',
    ],
)
def test_generator_avoids_true_text_in_any_spelling(true_text, mode):
    assert sample_texts_given_record(Record('a.png', 'the left puppet', None), mode) == {CLOSED}
    assert CLOSED not in sample_texts_given_record(Record('a.png', true_text, OTHER_BOX), mode)


@pytest.mark.parametrize('mode', FALSE_ALARM_MODES)
@pytest.mark.parametrize('name', ['./a.png', 'x/../a.png', '{}/a.png', 'link.png', 'copy.png'])
def test_generator_identifies_image_under_any_path(name, mode, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if name in ('link.png', 'copy.png'):
        Path('a.png').write_bytes(b'image')
        Path('copy.png').write_bytes(b'image')
        Path('link.png').symlink_to('a.png')
    assert not sample_texts_given_record(Record(name.format(Path.cwd()), CLOSED, OTHER_BOX), mode)


@pytest.mark.parametrize('mode', FALSE_ALARM_MODES)
@pytest.mark.parametrize('family', [*FAMILIES, 'Rosaceae'])
def test_generator_skips_image_with_box_generated_record(family, mode):
    generated = Record('./a.png', 'a crate', (), extra={'family': family, 'category': 'crate'})
    assert sample_texts_given_record(generated, mode) == (set() if family in FAMILIES else {CLOSED})


def test_expression_index_is_consistent_under_flip():
    true_texts = ['left-most tuba', 'Right hand gong']
    index = ExpressionIndex(Record('', text, BOX) for text in true_texts)
    flipped_index = ExpressionIndex(Record('', flip_expression(text), BOX) for text in true_texts)
    texts = ['leftmost tuba', 'rightmost tuba', 'righthand gong', 'left-hand gong']
    expected = [True, False, True, False]
    assert [index.matches(text) for text in texts] == expected
    assert [flipped_index.matches(flip_expression(text)) for text in texts] == expected
    assert normalize_text("The man's T-shirt") == normalize_text('mans tshirt')


@pytest.mark.parametrize('mode', FALSE_ALARM_MODES)
@pytest.mark.parametrize('num_images', [1, 2])
def test_generator_cost_is_linear_in_records_per_image(mode, num_images, monkeypatch):
    accesses, get_item = [], RecordTable.__getitem__
    monkeypatch.setattr(
        RecordTable,
        '__getitem__',
        lambda table, index: accesses.append(index) or get_item(table, index),
    )

    def count_accesses(count):
        table = RecordTable(
            Record(f'{index % num_images}.png', f'red cup {index // num_images}', BOX)
            for index in range(count)
        )
        accesses.clear()
        false_alarms = list(FalseAlarmGenerator(table).sample_each(range(count), mode, 0))
        assert len(false_alarms) == (count if mode == 'edit' else 0)
        return len(accesses)

    assert count_accesses(400) < 4.2 * count_accesses(100)


def test_generator_finds_swap_next_to_large_image():
    records = [Record('a.png', f'red cup {index}', BOX) for index in range(3000)]
    assert sample_texts(*records, Record('b.png', 'a gong', BOX), mode='swap') == {'a gong'}


@pytest.mark.parametrize(
    ('record', 'other'),
    [
        (Record('a.png', 'the red tuba', BOX), Record('b.png', 'both red tubas', BOX + OTHER_BOX)),
        (Record('a.png', 'both red tubas', BOX + OTHER_BOX), Record('b.png', 'a red tuba', BOX)),
        (Record('a.png', 'a gong', BOX), Record('b.png', 'tuba and gong', BOX + OTHER_BOX)),
    ],
)
def test_generator_avoids_swap_true_in_other_number_or_in_part(record, other):
    assert not sample_texts(record, other, mode='swap')


def test_generator_does_not_edit_enumeration():
    assert not sample_texts(Record('a.png', 'the red car and a dog', BOX + OTHER_BOX), mode='edit')


def test_generator_copies_plural_family_from_text_source():
    plural = Record('b.png', 'both red cars', BOX + OTHER_BOX, extra={'family': 'plural'})
    generator = FalseAlarmGenerator(RecordTable([Record('a.png', 'a gong', BOX), plural]))
    rng = random.Random(0)
    false_alarms = [
        generator.sample(index, [mode], rng)
        for index, mode in [(0, 'swap'), (1, 'edit'), (1, 'swap')]
    ]
    assert [record.extra.get('family') for record in false_alarms] == ['plural', 'plural', None]
