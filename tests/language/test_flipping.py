import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from irvg_mm.language import flip_expression, mentions_position


@pytest.mark.parametrize(
    ('text', 'flipped'),
    [
        ('otter on the left', 'otter on the right'),
        ('Left otter,  RIGHT of the raft.', 'Right otter,  LEFT of the raft.'),
        ('the leftmost otter', 'the rightmost otter'),
        ('left-hand otter', 'right-hand otter'),
        ('righthand otter', 'lefthand otter'),
        ('a lefty at bat', 'a righty at bat'),
        ("the otter's left paw", "the otter's right paw"),
        ('otter that is left of the raft', 'otter that is right of the raft'),
        ('otter on the right behind a raft', 'otter on the left behind a raft'),
        ('2nd otter from the left', '2nd otter from the right'),
        ('bright upright lamp at left', 'bright upright lamp at right'),
    ],
)
def test_flip_expression_swaps_direction_words(text, flipped):
    assert flip_expression(text) == flipped
    assert flip_expression(flipped) == text


@pytest.mark.parametrize(
    'text', ['', 'a light otter at night', 'brass clock', 'second otter from the top', "vet's van"]
)
def test_flip_expression_keeps_text_without_directions(text):
    assert flip_expression(text) == text


@pytest.mark.parametrize(
    'text',
    [
        'otter right behind the raft',
        'otter right next to the raft',
        'otter looking right at us',
        'otter left behind',
        'left over stew',
        'leftovers in a tin',
        'the stew that is left',
        'tin right side up',
        "otter at three o'clock",
        'otter at 9oclock',
        'otter facing north-east',
        'lowerleft otter',
        'otter on the rigth',
        'lft otter',
        'otter on the R',
        'lEft otter',
        'the third otter',
        'raft 71',
        'raft that says hello',
        'the "Daisy" raft',
        "the 'Daisy' raft",
    ],
)
def test_flip_expression_rejects_unsafe_text(text):
    assert flip_expression(text) is None


WORDS = "left right Left RIGHT leftmost righty bright the on is up behind over third otter , - 's"


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.lists(st.sampled_from(WORDS.split()), max_size=6).map(' '.join) | st.text())
def test_flip_expression_is_its_own_inverse(text):
    flipped = flip_expression(text)
    if flipped is not None:
        assert flip_expression(flipped) == text
    if flipped not in (None, text):
        assert mentions_position(text)


@pytest.mark.parametrize(
    'text',
    [
        'LEFT otter',
        'top otter',
        'otter in the corner',
        'third otter',
        '4th otter',
        'nearest otter',
        'cut-off otter',
        'otter next to a raft',
        'lowerleft otter',
        'otter on the rigth',
        "otter at 3 o'clock",
    ],
)
def test_mentions_position_detects_position_words(text):
    assert mentions_position(text)


@pytest.mark.parametrize('text', ['', 'bright laptop', 'upright otter with a stop sign', 'cut pie'])
def test_mentions_position_ignores_similar_words(text):
    assert not mentions_position(text)
