import pytest

from irvg_mm.language.categories import (
    COCO_CATEGORIES,
    Mention,
    find_mentions,
    get_confusable_categories,
)


def test_coco_categories_are_ordered_and_match_their_names():
    assert len(COCO_CATEGORIES) == 80
    assert COCO_CATEGORIES[::26] == ('person', 'handbag', 'hot dog', 'hair drier')
    for category in COCO_CATEGORIES:
        assert find_mentions(f'the {category}') == [Mention(category, 4, 4 + len(category))]


@pytest.mark.parametrize(
    ('text', 'categories'),
    [
        ('Guys on two SOFAS', ['person', 'couch']),
        ('catcher hugging a teddy', ['person', 'teddy bear']),
        ('a hot-dog for the puppies', ['hot dog', 'dog']),
        ('muddy baby elephant', ['elephant']),
        ('sleepy baby', ['person']),
        ('torn orange shirt', []),
        ('cyclist in orange', ['person']),
        ('an orange beside some knives', ['orange', 'knife']),
        ('cold pizza slice', ['pizza']),
        ('bus driver at a train station', ['person']),
        ('waiter in glasses', ['person']),
        ('', []),
    ],
)
def test_find_mentions_matches_synonyms_but_not_modifiers(text, categories):
    assert [mention.category for mention in find_mentions(text)] == categories


def test_confusable_categories_are_symmetric():
    assert get_confusable_categories('car') == {'car', 'truck', 'bus'}
    assert get_confusable_categories('giraffe') == {'giraffe'}
    for category in COCO_CATEGORIES:
        assert get_confusable_categories(category) <= set(COCO_CATEGORIES)
        assert all(
            category in get_confusable_categories(other)
            for other in get_confusable_categories(category)
        )
