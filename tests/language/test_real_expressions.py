import random
import re
from collections import Counter

import pytest

from irvg_mm.converters.refcoco import convert_minigpt, convert_transvg
from irvg_mm.language import flip_expression, mask_references, tag_words
from irvg_mm.language.edit_rules import EDIT_RULES
from irvg_mm.language.editing import draw_edit
from irvg_mm.records import Record, read_records
from irvg_mm.records.record_table import RecordTable
from irvg_mm.robust.generator import FALSE_ALARM_MODES, FalseAlarmGenerator


def load_records(path):
    if path.suffix == '.jsonl':
        return list(read_records(path))
    converter = convert_transvg if path.suffix == '.pth' else convert_minigpt
    rows = converter(path, path.with_suffix('.unwritten')).rows
    return [row for row in rows if isinstance(row, Record)]


@pytest.fixture(scope='module')
def expressions(real_data_root):
    paths = [*real_data_root.glob('photos/*.jsonl'), *real_data_root.glob('splits/*/*')]
    return sorted({record.text for path in paths for record in load_records(path)})


def count_words(text):
    return Counter(filter(None, (word.rstrip(',.;:!?') for word in text.split())))


def test_mask_references_removes_whole_non_nouns(expressions):
    rng = random.Random(0)
    num_masked, sample = 0, expressions[::8]
    for text in sample:
        nouns = Counter(word.text for word in tag_words(text) if word.is_noun)
        variants = mask_references(text, rng)
        for num_removed, variant in enumerate(variants, start=1):
            assert count_words(variant) <= count_words(text), text
            assert (count_words(text) - count_words(variant)).total() == num_removed, text
        if variants:
            num_masked += 1
            assert nouns <= Counter(word.text for word in tag_words(variants[-1])), text
    assert num_masked > len(sample) / 2


def test_flip_expression_changes_only_directions(expressions):
    num_rejected = 0
    for text in expressions:
        flipped = flip_expression(text)
        if flipped is None:
            num_rejected += 1
            continue
        assert flip_expression(flipped) == text
        assert re.split(r'(?i)\bleft|\bright', flipped) == re.split(r'(?i)\bleft|\bright', text)
        assert len(re.findall(r'(?i)\bleft', flipped)) == len(re.findall(r'(?i)\bright', text))
    assert num_rejected < len(expressions) / 20


@pytest.mark.parametrize(
    ('name', 'record_count', 'min_fraction'),
    [('minigpt/refcocog_test.json', 9602, 0.9), ('unc/unc_testA.pth', 5657, 0.75)],
)
def test_draw_edit_covers_most_expressions(real_data_root, name, record_count, min_fraction):
    table = RecordTable(load_records(real_data_root / 'splits' / name))
    rng = random.Random(0)
    false_alarms = list(filter(None, (draw_edit(table, index, rng) for index in range(len(table)))))
    assert len(table) == record_count
    assert len(false_alarms) >= min_fraction * record_count
    assert {edit.kind for edit in false_alarms} == set(EDIT_RULES)
    true_keys = {(record.image, record.text) for record in table}
    assert true_keys.isdisjoint((edit.image, edit.text) for edit in false_alarms)


@pytest.mark.parametrize('mode', FALSE_ALARM_MODES)
def test_false_alarms_differ_from_true_expressions(real_data_root, mode):
    table = RecordTable(load_records(real_data_root / 'splits/referit/referit_val.pth'))
    false_alarms = list(FalseAlarmGenerator(table).sample_each(range(len(table)), mode, 0))
    assert len(false_alarms) > len(table) / 2

    def make_key(record, text):
        return record.image, re.sub(r'\b(?:a|an|the)\b|[\W_]', '', text.lower())

    for transform in (str, flip_expression):
        true_keys = {make_key(record, text) for record in table if (text := transform(record.text))}
        false_keys = {
            make_key(record, text) for record in false_alarms if (text := transform(record.text))
        }
        assert true_keys.isdisjoint(false_keys)
