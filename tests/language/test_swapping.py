import random

from irvg_mm.language.expression_index import ExpressionIndex
from irvg_mm.language.swapping import SwapSampler
from irvg_mm.records import Record
from irvg_mm.records.record_table import RecordTable

BOX = ((0, 0, 5, 5),)


def sample_swap(table, rng, *labels):
    expression_index = ExpressionIndex(table[index] for index in table.get_record_indices(0))
    return SwapSampler(table, 0, expression_index, *labels).sample(0, rng)


def sample_swap_texts(texts, present_categories=None, labeled_categories=None):
    """Return the possible swaps for the first of `texts`, which each have their own image."""
    table = RecordTable(Record(f'{index}.jpg', text, BOX) for index, text in enumerate(texts))
    labels = [
        None if names is None else frozenset(names)
        for names in (present_categories, labeled_categories)
    ]
    swaps = (sample_swap(table, random.Random(seed), *labels) for seed in range(60))
    return {swap and swap.text for swap in swaps}


def test_swap_sampler_returns_absent_record_with_text_of_other_image():
    table = RecordTable(
        [
            Record('a.jpg', 'a teal kettle', BOX, 9, 9, extra={'id': 1}),
            Record('./a.jpg', 'a tuba', BOX),
            Record('b.jpg', 'The tuba.', BOX),
            Record('b.jpg', 'a harp', ()),
            Record('b.jpg', 'a gong', BOX),
        ]
    )
    extra = {'id': 1, 'source_text': 'a teal kettle'}
    for seed in range(20):
        swap = sample_swap(table, random.Random(seed))
        assert swap == Record('a.jpg', 'a gong', (), 9, 9, 'swap', extra)


def test_swap_sampler_avoids_present_confusable_and_unknown_subjects():
    texts = ['original', 'a sleepy guy', 'a rusty truck', 'the nearer one', 'a dog beside a man']
    assert sample_swap_texts(texts) == set(texts[1:])
    assert sample_swap_texts(texts, {'person', 'car'}) == {'a dog beside a man'}
    assert sample_swap_texts(texts, {'person', 'car', 'dog'}) == {'the nearer one'}
    assert sample_swap_texts(texts, {'pedestrian', 'car'}) == {'a dog beside a man'}


def test_swap_sampler_matches_custom_categories():
    texts = [
        'original',
        'two Batteries',
        'the boxes',
        'a fuse box lid',
        'a forklift',
        'a sleepy guy',
    ]
    labeled = {'battery', 'box', 'forklift'}
    # People are not labeled, so only the forklift is known to be absent.
    assert sample_swap_texts(texts, {'battery', 'box'}, labeled) == {'a forklift'}
    assert sample_swap_texts(texts[:5], {'battery', 'box'}) == {'a forklift'}


def test_swap_sampler_finds_rare_eligible_text():
    assert sample_swap_texts(['a tuba'] * 700 + ['a gong']) == {'a gong'}
    assert sample_swap_texts(['original', 'a sleepy guy'], {'person'}) == {None}


def test_swap_sampler_avoids_text_implied_by_image():
    texts = ['man on the left in red', 'left guy', 'person', 'man wearing red', 'man in blue']
    assert sample_swap_texts(texts) == {'man in blue'}


def test_swap_sampler_treats_singleton_plural_as_plural():
    plural_record = Record('b.jpg', 'every cup', BOX, extra={'family': 'plural'})

    def sample_for_text(text):
        record = Record('a.jpg', text, BOX)
        return SwapSampler(
            RecordTable([record, plural_record]), 0, ExpressionIndex([record])
        ).sample(0, random.Random(0))

    assert sample_for_text('the cup') is None
    assert sample_for_text('the dog').extra['family'] == 'plural'
    assert ExpressionIndex([plural_record]).matches('all cups')
