import pytest

from irvg_mm.language.parser import find_subject_category, parse_subject, parse_target_description
from irvg_mm.utils.colors import COLOR_NAMES


@pytest.mark.parametrize(
    ('text', 'category'),
    [
        ('jockey on horse', 'person'),
        ('left dusty giraffe', 'giraffe'),
        ('the table under the pizza', 'dining table'),
        ('there is a slice of cold pizza', 'pizza'),
        ('the sleeping cat', 'cat'),
        ('mauve shirt guy', 'person'),
        ('shirt of the man', None),
        ('mauve shirt', None),
        ("the waiter's tray", None),
        ('glove holding fork', None),
        ('bent bike wheel', None),
    ],
)
def test_find_subject_category_returns_head_category(text, category):
    assert find_subject_category(text) == category


@pytest.mark.parametrize(
    ('text', 'names'),
    [
        ('The cracked pipe on the left.', ('cracked pipe', 'pipe')),
        ('leftmost white blood cell', ('white blood cell', 'blood cell')),
        ('puffin furthest to the right', ('puffin',)),
        ('the big fish left', ('fish',)),
        ("the dog's tail", ('tail',)),
        ('both valves', ('valves',)),
        ('find the pipe', ('pipe',)),
        ('point at a pair of gloves', ('gloves',)),
        ('the valve lies left', ('valve',)),
        ('the one on the left', ()),
    ],
)
def test_parse_subject_omits_selectors(text, names):
    assert parse_subject(text).names == names


def test_parse_target_description_extracts_properties():
    description = parse_target_description(
        'second navy guy from the left holding a kite', COLOR_NAMES
    )
    assert (description.categories, description.position_ranks) == (('person',), {'left': 1})
    assert (description.context_categories, description.color.name) == ({'kite'}, 'blue')
    assert parse_target_description('striped sweater', COLOR_NAMES).categories == ('person',)


def test_parse_target_description_ignores_properties_of_anchor():
    description = parse_target_description('cow to the left of a red truck', COLOR_NAMES)
    assert description.position_ranks == {}
    assert description.color is None
