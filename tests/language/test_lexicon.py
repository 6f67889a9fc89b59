import pytest

from irvg_mm.language.lexicon import is_countable, pluralize

PLURAL_PAIRS = """
    bus>buses; puppy>puppies; donkey>donkeys; starfish>starfish; wine glass>wine glasses;
    white blood cell>white blood cells; computer mouse>computer mice; bookshelf>bookshelves;
    bottle of water>bottles of water; arrow left>arrows left; pick up truck>pick up trucks;
    fireman>firemen; human>humans; tomato>tomatoes; piano>pianos; giraffe>giraffes; lens>lenses;
    person with helmet>people with helmet; pocketknife>pocketknives; t-shirt>t-shirts
"""


@pytest.mark.parametrize('pair', PLURAL_PAIRS.split(';'))
def test_pluralize_inflects_head_noun(pair):
    singular, plural = pair.strip().split('>')
    assert is_countable(singular) and pluralize(singular) == plural


@pytest.mark.parametrize(
    'name', ['skis', 'platelets', 'people', 'rust', 'class 3', 'no helmet', '\u732b', '']
)
def test_is_countable_rejects_plurals_and_mass_nouns(name):
    assert not is_countable(name)
