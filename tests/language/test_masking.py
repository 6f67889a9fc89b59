import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from irvg_mm.errors import InputError
from irvg_mm.language import mask_references

FIGURE_2_TEXT = 'white and black cat laying on orange cat'
NOUNS = ['bear', 'sink', 'bowl', 'otter', "vet's", 't-shirt', 'zorblat']
NON_NOUNS = ['the', 'on', 'and', 'is', 'his', 'two', 'tall', 'red', 'holding', 'not', "isn't"]


def sample_variant_sequences(text, **options):
    return {tuple(mask_references(text, random.Random(seed), **options)) for seed in range(100)}


def test_mask_references_reproduces_figure_2_of_paper():
    sequences = sample_variant_sequences(FIGURE_2_TEXT)
    assert (
        'white black cat laying on orange cat',
        'white black cat laying orange cat',
        'white black cat laying cat',
    ) in sequences
    # "and" and "on" in either order, then one of three colors or the verb.
    assert len(sequences) == 2 * 4
    assert {sequence[1] for sequence in sequences} == {'white black cat laying orange cat'}


def test_mask_references_follows_tier_order():
    assert sample_variant_sequences('the otter is slowly eating fish', count=9) == {
        ('otter is slowly eating fish', 'otter slowly eating fish', 'otter slowly fish')
    }


@pytest.mark.parametrize('text', ['', ' ', '...', 'otter', 'stop sign', 'the orange', 'red van.'])
def test_mask_references_needs_two_non_nouns(text):
    assert sample_variant_sequences(text) == {()}


def test_mask_references_inserts_mask_token():
    assert sample_variant_sequences('The otter is wet', mask_token='[MASK]') == {
        ('[MASK] otter is wet', '[MASK] otter [MASK] wet')
    }


@pytest.mark.parametrize(
    ('text', 'variant'),
    [
        ("the vet's otter isn't", "vet's otter isn't"),
        ("it's the otter", "it's otter"),
        ('it\u2019s the otter', 'it\u2019s otter'),
        ("it ' s the wet otter", "it ' s wet otter"),
        ('the black-and-white otter swimming', 'black-and-white otter swimming'),
        ('the wet black - and - white otter', 'wet black - and - white otter'),
        ('hat on, swimming', 'hat, swimming'),
        ('hat, on, swimming', 'hat, swimming'),
        ('hat , on , swimming', 'hat , swimming'),
        ('wet otter, hat on.', 'wet otter, hat.'),
        ('the otter (in water)', 'otter (in water)'),
    ],
)
def test_mask_references_keeps_words_intact(text, variant):
    assert {sequence[0] for sequence in sample_variant_sequences(text)} == {variant}


@settings(derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(NOUNS + NON_NOUNS), max_size=12), st.integers(0, 6), st.integers())
def test_mask_references_removes_one_non_noun_per_variant(words, count, seed):
    variants = mask_references(' '.join(words), random.Random(seed), count=count)
    assert variants == mask_references(' '.join(words), random.Random(seed), count=count)
    assert len(variants) <= count
    for variant in variants:
        variant_words = variant.split()
        assert variant_words in [words[:index] + words[index + 1 :] for index in range(len(words))]
        assert [word for word in variant_words if word in NOUNS] == [
            word for word in words if word in NOUNS
        ]
        assert set(variant_words) & set(NON_NOUNS)
        words = variant_words


@settings(derandomize=True, deadline=None)
@given(
    st.text() | st.lists(st.sampled_from([*NON_NOUNS, *' ,.-"\'(\n']), max_size=20).map(' '.join)
)
def test_mask_references_returns_no_empty_variant(text):
    assert all(variant.strip() for variant in mask_references(text, random.Random(0)))


def test_mask_references_rejects_negative_count():
    with pytest.raises(InputError, match='0 or more'):
        mask_references(FIGURE_2_TEXT, random.Random(0), count=-1)


def test_mask_references_keeps_distributive_quantifier():
    for seed in range(10):
        variants = mask_references('every small red cup', random.Random(seed))
        assert variants[-1] == 'every cup'
