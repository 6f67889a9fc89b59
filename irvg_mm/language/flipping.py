"""The effect of a horizontal flip or a crop on an expression.

The rules are conservative: a skipped augmentation costs little, but a wrong one corrupts a label.
"""

import re
from string import ascii_lowercase

from irvg_mm.language.lexicon import FLIPPED_WORDS, ORDINALS, POSITIONS, WORD_PATTERN, parse_words


def _generate_typos(word: str) -> set[str]:
    """Return every string within one deletion, transposition, insertion or substitution."""
    typos = set()
    for index in range(len(word) + 1):
        head, tail = word[:index], word[index:]
        typos |= {head + tail[1:], head + tail[1:2] + tail[:1] + tail[2:]}
        typos |= {head + letter + rest for letter in ascii_lowercase for rest in (tail, tail[1:])}
    return typos


def _build_alternation(words: str) -> str:
    return f'(?:{"|".join(words.split())})'


_CASED_FLIPPED_WORDS = {
    change_case(word): change_case(flipped_word)
    for word, flipped_word in FLIPPED_WORDS.items()
    for change_case in (str.lower, str.upper, str.capitalize)
}
#: Valid words that contain or resemble "left" or "right".
_NON_DIRECTION_WORDS = parse_words("""
    bright brighter brightest brightly brightness cleft copyright deft eight fight fright frightened
    heft lift light loft might night sight tight upright
""")
_MISSPELLED_DIRECTIONS = parse_words('l lf lhs lt r rgt rhs rht rite rt').union(
    *map(_generate_typos, ('left', 'right', 'leftmost', 'rightmost'))
)
#: Clock and compass directions, which a flip changes but no word swap corrects.
_BEARING_PATTERN = re.compile(
    r'\b(?:o ?clock|\d+ ?o?clock|noon|(?:anti|counter)?clockwise|starboard'
    r'|(?:north|south)?(?:east|west)(?:ern|ward|wards|most|ernmost)?)\b'
)
_ORDINAL_REGEX = rf'(?:{"|".join(sorted(ORDINALS))}|\d+(?:st|nd|rd|th))'

# The next patterns apply after "right" is replaced with "left". They therefore reject a text and
# its flipped form alike, which makes `flip_expression` its own inverse.
_DIRECTION_PREFIX_REGEX = _build_alternation("""
    the on to at from far farthest furthest extreme top bottom upper lower his her its their my our
    your
""")
_LOCATIVE_REGEX = _build_alternation("""
    above across after against along around at atop before behind below beneath beside besides
    between by dead down here in infront inside into near next off on onto opposite out outside over
    past smack there through to toward towards under underneath up where
""")
#: "Right behind" means "just behind", unless a prefix is captured: "on the right behind".
_INTENSIFIER_PATTERN = re.compile(
    rf'(?:\b({_DIRECTION_PREFIX_REGEX}) )?\bleft(?= {_LOCATIVE_REGEX}\b)'
)
_IDIOM_PATTERN = re.compile(
    r'\bleft (?:ajar|alone|angles?|angled|away|click|now|open|overs|side up|unattended|way)\b'
    r'|\b(?:are|be|been|has|have|is|was|were) left\b(?! (?:of|most|side|hand|handed)\b)'
    r'|\b(?:all|not quite|up) left\b|\bleft over$'
)
#: References to printed text, which is mirrored in a flipped image.
_PRINTED_TEXT_PATTERN = re.compile(
    r'\b(?:(?!\d+(?:st|nd|rd|th)\b)[^\W\d]*\d\w*|'
    + _build_alternation("""
        digits? labell?ed lettering letters? marked named numbered numbers? reads says? saying
        spells? text titled words? writing written
    """)
    + r')\b'
)
_QUOTE_PATTERN = re.compile(r"""["\u201c\u201d]|(?<!\w)['\u2018]\w[^'\u2018]*['\u2019](?!\w)""")
#: "The second zebra" implicitly counts from the left.
_UNDIRECTED_ORDINAL_PATTERN = re.compile(
    rf'\b{_ORDINAL_REGEX}\b(?! (?:base|baseman|floor|row|shelf)\b'
    r'|(?: \w+){0,2} from (?:the )?(?:back|bottom|front|top)\b)'
)

_CROP_SENSITIVE_WORDS = POSITIONS | parse_words("""
    above behind below beneath beside between biggest border centered close closer closest closeup
    corner corners cropped cutoff distance distant edge edges end entire far farther farthest
    forefront foremost frame full fully furthest further half halfway higher highest infront largest
    lowest near nearer nearest next north offscreen outermost partial partially partly row side
    sides sliver smallest south under underneath visible whole
""")
_CROP_SENSITIVE_PATTERN = re.compile(
    rf'\b(?:{_ORDINAL_REGEX}|(?:cut|chopped) (?:off|out)|off (?:screen|camera)|barely|part of'
    r'|(?:of|in) (?:the )?(?:image|photo|pic|picture|shot|view)|(?:can|cant|cannot|can t) see)\b'
)


def flip_expression(text: str) -> str | None:
    """Swap the direction words of `text` for a horizontal flip, preserving their case.

    Returns:
        The flipped text, or None if the image must not be flipped: for a "left" or "right" that
        may be an idiom ("right behind", "left over") or is misspelled ("lowerleft", "rigth"),
        clock and compass directions, ordinals without a direction, and printed text.
    """
    words = WORD_PATTERN.findall(text)
    if any(_resembles_direction(word.lower()) for word in set(words) - _CASED_FLIPPED_WORDS.keys()):
        return None
    canonical_text = ' '.join(words).lower().replace('right', 'left')
    has_direction = not _CASED_FLIPPED_WORDS.keys().isdisjoint(words)
    if (
        _BEARING_PATTERN.search(canonical_text)
        or _PRINTED_TEXT_PATTERN.search(canonical_text)
        or _QUOTE_PATTERN.search(text)
        or _IDIOM_PATTERN.search(canonical_text)
        or not all(_INTENSIFIER_PATTERN.findall(canonical_text))
        or (not has_direction and _UNDIRECTED_ORDINAL_PATTERN.search(canonical_text))
    ):
        return None
    return WORD_PATTERN.sub(lambda match: _CASED_FLIPPED_WORDS.get(match[0], match[0]), text)


def mentions_position(text: str) -> bool:
    """Return whether a crop could change the target of `text`.

    That holds if it mentions a position, an order, a distance, visibility or a nearby object.
    """
    words = WORD_PATTERN.findall(text.lower())
    if any(word in _CROP_SENSITIVE_WORDS or _resembles_direction(word) for word in words):
        return True
    text = ' '.join(words)
    return bool(_CROP_SENSITIVE_PATTERN.search(text) or _BEARING_PATTERN.search(text))


def _resembles_direction(word: str) -> bool:
    return word not in _NON_DIRECTION_WORDS and (
        'left' in word or 'right' in word or word in _MISSPELLED_DIRECTIONS
    )
