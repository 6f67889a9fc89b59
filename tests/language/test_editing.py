import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from irvg_mm.language.categories import COCO_CATEGORIES
from irvg_mm.language.edit_rules import EDIT_RULES
from irvg_mm.language.editing import MAX_TEXT_LENGTH, Edit, draw_edit, edits
from irvg_mm.records import Record
from irvg_mm.records.record_table import RecordTable

BOX, OTHER_BOX = ((0, 0, 5, 5),), ((5, 5, 9, 9),)


def sample_edit_texts(text, *other_texts, present_categories=None):
    """Return the possible edits of `text`, given the expressions of another target."""
    records = [Record('a.jpg', other, OTHER_BOX) for other in other_texts]
    table = RecordTable([Record('a.jpg', text, BOX), *records])
    rng = random.Random(0)
    return {edit.text for _ in range(400) if (edit := draw_edit(table, 0, rng, present_categories))}


@pytest.mark.parametrize(
    ('text', 'edited', 'kind'),
    [
        ('Two men on a horse', 'Two men on an elephant', 'noun'),
        ('An elephant dozing', 'A zebra dozing', 'noun'),
        ('AN ELEPHANT DOZING', 'A ZEBRA DOZING', 'noun'),
        ('Boats at dusk', 'Buses at dusk', 'noun'),
        ('a coffee table at dusk', 'a bed at dusk', 'noun'),
        ('a waiter at dusk', 'a skier at dusk', 'noun'),
        ('a diver in a red helmet', 'a diver in a yellow helmet', 'attribute'),
        ('an orange canoe', 'a blue canoe', 'attribute'),
        ('light blue canoe', 'red canoe', 'attribute'),
        ('a keeper beside an elephant', 'a keeper far away from an elephant', 'spatial'),
        ('red canoe on the left', 'red canoe on the right', 'spatial'),
        ('A waiter wearing glasses', 'A waiter without glasses', 'fine-grained'),
        ('runner number 18', 'runner number 11', 'fine-grained'),
    ],
)
def test_edits_include_expected_replacement(text, edited, kind):
    assert Edit(edited, kind) in edits(text)


@pytest.mark.parametrize(
    ('text', 'kind'),
    [
        ('canoe on the left', 'spatial'),
        ('red canoe right behind', 'spatial'),
        ('a zebra behind another zebra', 'spatial'),
        ('canoe that is not red', 'attribute'),
        ('red or pink canoe', 'attribute'),
        ('an orange on ice', 'attribute'),
        ('a white waiter', 'attribute'),
        ('off-white canoe', 'attribute'),
        ('a mug of cocoa', 'noun'),
        ('the pizza crust', 'noun'),
        ('clown with a hat and a tray', 'fine-grained'),
    ],
)
def test_edits_exclude_possibly_true_replacement(text, kind):
    assert kind not in {edit.kind for edit in edits(text)}


def test_draw_edit_avoids_words_of_other_expressions():
    assert {'blue canoe', 'red bus', 'red truck'} <= sample_edit_texts('red canoe')
    assert sample_edit_texts('red canoe', 'navy van') == {
        'green canoe',
        'yellow canoe',
        'red train',
        'red airplane',
        'red motorcycle',
        'red bicycle',
    }
    assert 'waiter in red on right' in sample_edit_texts('waiter in red on left')
    assert 'waiter in red on right' not in sample_edit_texts(
        'waiter in red on left', 'rightmost fellow'
    )


def test_draw_edit_avoids_present_categories():
    assert sample_edit_texts('a canoe', present_categories=frozenset({'truck', 'bicycle'})) == {
        'a train',
        'an airplane',
    }
    assert not sample_edit_texts('a waiter', present_categories=frozenset(COCO_CATEGORIES))


def test_draw_edit_avoids_matching_a_distractor():
    assert 'waiter without glasses' in sample_edit_texts('waiter with glasses', 'a canoe')
    assert 'waiter without glasses' not in sample_edit_texts('waiter with glasses', 'a chef')
    assert 'bald waiter without glasses' in sample_edit_texts('bald waiter with glasses', 'a chef')


def test_draw_edit_returns_absent_record_of_same_image():
    table = RecordTable(
        [
            Record('a.jpg', 'red thing', BOX, 9, 9, extra={'id': 1}),
            Record('b.jpg', 'blue green yellow', ()),
            Record('b.jpg', 'red canoe', None),
        ]
    )
    edit = draw_edit(table, 0, random.Random(0))
    extra = {'id': 1, 'source_text': 'red thing'}
    assert edit == Record('a.jpg', edit.text, (), 9, 9, 'attribute', extra)
    assert edit == draw_edit(table, 0, random.Random(0))
    assert draw_edit(table, 1, random.Random(0)) is None
    assert draw_edit(table, 2, random.Random(0)) is None


def test_edits_skip_overlong_text():
    assert edits('red canoe ' * MAX_TEXT_LENGTH) == []


TOKENS = ['a', 'An', 'red', 'dog', 'next to', 'with', 'hat', 'number', '7', '-', '_', 'İ', '²', ',']


@settings(derandomize=True, deadline=None)
@given(st.text() | st.lists(st.sampled_from(TOKENS)).map(' '.join))
def test_edits_always_change_text(text):
    assert all(edit.text != text and edit.kind in EDIT_RULES for edit in edits(text))
