"""Replacement rules for the paper's four kinds of edited false alarm (its section 4.1)."""

import re
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

from irvg_mm.language.categories import Mention, find_mentions
from irvg_mm.language.lexicon import (
    AUXILIARIES,
    COLORS,
    CONNECTIVES,
    DETERMINERS,
    HORIZONTAL_DIRECTIONS,
    ORDINALS,
    POSITIONS,
    VERBS,
    Substitutions,
    parse_phrase_groups,
    parse_substitutions,
    parse_words,
    pluralize,
)

_TOKEN_PATTERN = re.compile(r'[^\W_]+|\S')
_MAX_PHRASE_LENGTH = 3
_WORDS_AFTER_NOUN = (CONNECTIVES | AUXILIARIES | VERBS | POSITIONS | COLORS | ORDINALS).union(
    parse_words("""
        all almost alone closer closest cut directly far farthest furthest half held he just kept
        lays lies nearest not only partially ready rests rides seen she shown slightly stands that
        thats the w walks we you 2nd 3rd
    """)
)
#: Attributes that distinguish a target from other instances of its category.
_DISTINCTIVE_WORDS = COLORS | parse_words("""
    apron backpack bald beard checkered floral glasses helmet number plaid ponytail scarf striped
    stripes suit sunglasses tie vest wicker
""")


class Replacement(NamedTuple):
    """A `substitute` for the characters `text[start:end]`.

    Attributes:
        category: The COCO category that must be absent for the result to be false.
        matches_distractor: Whether the result holds for most other instances of the target's
            category, as "the man without glasses" does.
    """

    start: int
    end: int
    substitute: str
    category: str | None = None
    matches_distractor: bool = False


class TokenizedText:
    """The lowercase tokens of `text`. An index that is out of range gives the empty string."""

    def __init__(self, text: str) -> None:
        self.matches = list(_TOKEN_PATTERN.finditer(text))
        self.words = [match[0].lower() for match in self.matches]
        self.mentions = find_mentions(text)

    def __getitem__(self, index: int) -> str:
        return self.words[index] if 0 <= index < len(self.words) else ''

    def find_phrases(self, rules: Substitutions) -> Iterator[tuple[int, int, tuple[str, ...]]]:
        """Yield the start, stop and substitutes of each longest match of a phrase in `rules`."""
        start = 0
        while start < len(self.words):
            for stop in range(min(start + _MAX_PHRASE_LENGTH, len(self.words)), start, -1):
                if substitutes := rules.get(' '.join(self.words[start:stop])):
                    if not self.is_hyphenated(start, stop):
                        yield start, stop, substitutes
                    break
            start = stop

    def get_category(self, index: int) -> str | None:
        """Return the COCO category whose mention starts at token `index`, or None."""
        offset = self.matches[index].start() if self[index] else None
        return next((category for category, start, _ in self.mentions if start == offset), None)

    def is_hyphenated(self, start: int, stop: int) -> bool:
        """Return whether tokens `start:stop` are part of a compound such as "off-white"."""
        return not {'-', '/'}.isdisjoint((self[start - 1], self[stop]))

    def is_generic_without(self, start: int, stop: int) -> bool:
        """Return whether no word outside `start:stop` distinguishes the target from distractors."""
        return _DISTINCTIVE_WORDS.isdisjoint(self.words[:start] + self.words[stop:])

    def is_phrase_end(self, stop: int) -> bool:
        """Return whether a noun before token `stop` is a head noun, unlike in "pizza crust"."""
        word = self[stop]
        return not word.isalnum() or word in _WORDS_AFTER_NOUN or word.endswith(('ing', 'ed'))

    def replace_span(
        self,
        start: int,
        stop: int,
        *substitutes: str,
        category: str | None = None,
        matches_distractor: bool = False,
    ) -> Iterator[Replacement]:
        """Yield a `Replacement` of tokens `start:stop` for each of `substitutes`."""
        span = self.matches[start].start(), self.matches[stop - 1].end()
        return (Replacement(*span, phrase, category, matches_distractor) for phrase in substitutes)


# Noun edits: "two men on a horse" becomes "two men on an elephant".

#: Groups of categories that occur in the same contexts.
_INTERCHANGEABLE_CATEGORIES = parse_phrase_groups("""
    horse cow elephant zebra giraffe bear sheep dog; cat dog bird teddy_bear;
    car truck bus train boat airplane motorcycle bicycle;
    traffic_light fire_hydrant stop_sign parking_meter; backpack handbag suitcase umbrella;
    frisbee kite sports_ball baseball_bat tennis_racket baseball_glove umbrella;
    skateboard surfboard snowboard bicycle; bottle wine_glass cup bowl vase;
    fork knife spoon toothbrush; banana apple orange carrot broccoli;
    pizza sandwich hot_dog donut cake; chair couch bench bed dining_table toilet;
    tv laptop keyboard cell_phone remote mouse book clock;
    microwave oven toaster sink refrigerator; potted_plant clock suitcase;
    hair_drier toothbrush
""")
#: Labels have no gender, but an image without skis has no skier.
_CATEGORY_BY_PERSON_ROLE = {
    'skier': 'skis',
    'surfer': 'surfboard',
    'skateboarder': 'skateboard',
    'tennis player': 'tennis racket',
    'batter': 'baseball bat',
}
_SHORT_NAMES = {'dining table': 'table', 'sports ball': 'ball'}
_INVARIANT_NOUNS = parse_words(
    'baggage broc broccoli broccolli brocoli brocolli cattle luggage sheep'
)
_IRREGULAR_PLURALS = parse_words("""
    calves children geese men mice oxen people women gentlemen policemen
""")
_SPORT_PATTERN = re.compile(
    r'(?i)(?:skis?|skii\w*|(?:surf|skate|snow)(?:s|ing|boards?|boarding)?|tennis|rac(?:k|qu)ets?)$'
)
_NON_COCO_NOUNS = parse_substitutions("""
    shirt tshirt t_shirt t_-_shirt sweater sweatshirt hoodie jersey blouse > coat apron;
    jacket coat suit vest uniform > dress apron; dress apron skirt > coat suit;
    pants jeans trousers > shorts; shorts > jeans;
    plate tray dish pan pot > basket box; container box basket bucket > plate;
    pillow blanket towel napkin > newspaper basket; window door mirror > staircase fireplace;
    wall fence > waterfall tent; tree bush > tent statue; trees bushes flowers > flags candles;
    building house tower church > tent waterfall; buildings houses > tents;
    mountain hill rock > bridge tent; mountains hills rocks > bridges tents;
    grass > snow sand; snow sand dirt > grass; sky > ceiling; ceiling > sky; clouds > balloons;
    street road sidewalk field > lake; river lake ocean sea beach > road; sign lamp pole > flag
""")
#: These are replaced with their noun: "coffee table" becomes "bed", not "coffee bed".
_COMPOUND_MODIFIERS = parse_words("""
    baseball beer city coffee commuter computer decker delivery dinner dining double dump fire
    flower food kitchen office park passenger picnic polar police school soccer tea tennis tour wii
    water wine
""")
_WORDS_BEFORE_NOUN = (
    DETERMINERS | CONNECTIVES | AUXILIARIES | COLORS | POSITIONS | ORDINALS
).union(
    parse_words("""
        2nd 3rd adult asian baby bald big bigger biggest blurry bright clear closer closest corner
        dark darker elderly empty far farthest fat female four full furthest half headless holds
        huge iron large larger largest leather light lighter little long main male metal mini most
        nearest old older one open other partial plaid plastic ripe round s shirt short shorter
        shortest side small smaller smallest square tall taller tallest three tiny two visible wears
        whole wood wooden young younger
    """)
)


def _propose_noun_edits(tokens: TokenizedText) -> Iterator[Replacement]:
    starts = {match.start(): index for index, match in enumerate(tokens.matches)}
    stops = {match.end(): index + 1 for index, match in enumerate(tokens.matches)}
    for mention in tokens.mentions:
        yield from _replace_mention(tokens, mention, starts[mention.start], stops[mention.end])
    for start, stop, substitutes in tokens.find_phrases(_NON_COCO_NOUNS):
        if _is_complete_noun(tokens, start, stop):
            yield from tokens.replace_span(start, stop, *substitutes)


def _replace_mention(
    tokens: TokenizedText, mention: Mention, start: int, stop: int
) -> Iterator[Replacement]:
    noun = tokens[stop - 1]
    while tokens[start - 1] in _COMPOUND_MODIFIERS:
        start -= 1
    if noun in _INVARIANT_NOUNS and tokens[start - 1] in ('of', 'some', 'two', 'three'):
        return
    # A model could reject "the surfer's right ski" from the text alone.
    words = (match[0] for match in tokens.matches)
    if mention.category == 'person' and any(map(_SPORT_PATTERN.match, words)):
        return
    if _is_complete_noun(tokens, start, stop):
        has_plural_suffix = noun.endswith('s') and not noun.endswith(('ss', 'bus'))
        is_plural = noun in _IRREGULAR_PLURALS or has_plural_suffix
        is_plural &= tokens[start - 1] not in ('a', 'an')  # "a women" is a common typo
        for name, category in _get_noun_substitutes(mention.category).items():
            substitute = pluralize(name) if is_plural else name
            yield from tokens.replace_span(start, stop, substitute, category=category)


@cache
def _get_noun_substitutes(category: str) -> dict[str, str]:
    """Map each noun that can replace `category` to the category that must then be absent."""
    if category == 'person':
        return _CATEGORY_BY_PERSON_ROLE
    others = (name for group in _INTERCHANGEABLE_CATEGORIES if category in group for name in group)
    return {_SHORT_NAMES.get(name, name): name for name in others if name not in _INVARIANT_NOUNS}


def _is_complete_noun(tokens: TokenizedText, start: int, stop: int) -> bool:
    """Return whether tokens `start:stop` are not part of a compound or of "a cup of tea"."""
    previous = tokens[start - 1]
    return (
        (
            not previous.isalpha()
            or previous in _WORDS_BEFORE_NOUN
            or previous.endswith(('ing', 'ed'))
        )
        and tokens.is_phrase_end(stop)
        and tokens[stop] != 'of'
        and not tokens.is_hyphenated(start, stop)
    )


# Attribute edits: "a red helmet" becomes "a yellow helmet".

#: Only distant colors are substituted, since annotators disagree on adjacent ones.
_OBJECT_COLORS = parse_substitutions("""
    red maroon burgundy > blue green yellow; pink orange > blue green black;
    yellow gold golden > blue purple black;
    blue navy teal turquoise > red yellow brown; green > red purple pink; purple > green yellow;
    black > red yellow white pink; white > red green black blue;
    brown tan beige > blue green purple; gray grey silver > red yellow green
""")
_FUR_COLORS = parse_substitutions("""
    black > white; white > black brown; brown tan gray grey > black white
""")
_HAIR_COLORS = parse_substitutions("""
    black brown dark > blond red; blond blonde gray grey white red > black
""")
_ALL_COLORS = _OBJECT_COLORS | _HAIR_COLORS
_FURRY_CATEGORIES = parse_words('bear cat cow dog horse sheep')
_SHADES = parse_words('bright dark deep light lime neon pale')
#: A color before one of these is part of a name or describes skin.
_FIXED_COLOR_NOUNS = parse_words('bean beans berries bull juice onion onions skin skinned sox wine')
_MATERIALS = parse_substitutions("""
    wooden wicker > metal plastic; metal plastic > wooden; leather > wooden
""")
#: Relative adjectives, whose antonym can describe a distractor.
_ANTONYMS = parse_substitutions("""
    big large huge > small; small tiny > large; bigger larger > smaller; smaller > larger;
    biggest largest > smallest; smallest > largest; tall > short; taller > shorter;
    shorter > taller; tallest > shortest; young > old; elderly > young; older > younger;
    younger > older; empty > full; closed > open
""")
_NON_NOUNS = _WORDS_AFTER_NOUN - COLORS
_POSES = parse_substitutions("""
    standing walking running > sitting; sitting seated kneeling crouching > standing
""")
_WORDS_AFTER_POSE = parse_words('at behind beside by in near next on with') | {''}


def _propose_attribute_edits(tokens: TokenizedText) -> Iterator[Replacement]:
    yield from _replace_colors(tokens)
    for rules in (_MATERIALS, _ANTONYMS):
        for start, stop, substitutes in tokens.find_phrases(rules):
            if tokens[stop].isalpha() and tokens[stop] not in _NON_NOUNS:
                is_generic = rules is _ANTONYMS and tokens.is_generic_without(start, stop)
                yield from tokens.replace_span(
                    start, stop, *substitutes, matches_distractor=is_generic
                )
    if tokens.mentions and tokens.mentions[0].category == 'person':
        for start, stop, [pose] in tokens.find_phrases(_POSES):
            if tokens[stop] in _WORDS_AFTER_POSE:
                is_generic = tokens.is_generic_without(start, stop)
                yield from tokens.replace_span(start, stop, pose, matches_distractor=is_generic)


def _replace_colors(tokens: TokenizedText) -> Iterator[Replacement]:
    for start, stop, _ in tokens.find_phrases(_ALL_COLORS):
        previous_word, next_word = tokens[start - 1], tokens[stop]
        if (
            next_word in _FIXED_COLOR_NOUNS
            or not COLORS.isdisjoint((previous_word, next_word))
            or previous_word in ('off', 'sky')
            or tokens.get_category(start) == 'orange'
            or tokens.get_category(stop) == 'person'
        ):
            continue
        substitutes = _select_palette(tokens, start).get(tokens[start], ())
        # The shade is replaced too, or "light blue" could become "light black".
        yield from tokens.replace_span(start - (previous_word in _SHADES), stop, *substitutes)


def _select_palette(tokens: TokenizedText, index: int) -> Substitutions:
    """Return the color substitutions that suit the noun which the color at `index` modifies."""
    if tokens[index + 1] in ('hair', 'haired', 'beard'):
        return _HAIR_COLORS
    while tokens[index] in COLORS or tokens[index] in ('and', ',', '&'):
        index += 1
    return _FUR_COLORS if tokens.get_category(index) in _FURRY_CATEGORIES else _OBJECT_COLORS


# Spatial edits: "beside an elephant" becomes "far away from an elephant".

_RELATIONS = parse_substitutions("""
    next_to beside near near_to close_to alongside > far_away_from;
    in_front_of infront_of > behind; behind > in_front_of; on_top_of atop > under;
    under underneath beneath > on_top_of; above > below; below > above; inside > outside
""")
_RELATION_BLOCKERS = DETERMINERS | parse_words('directly from immediately just of right very')
#: Alone, these select one of several instances, so the antonym selects another.
_POSITION_ANTONYMS = parse_substitutions("""
    left > right; right > left; leftmost > rightmost; rightmost > leftmost;
    foreground > background; background > foreground; closest_to nearest_to > farthest_from;
    farthest_from furthest_from > closest_to
""")
#: After any other word, "right" can mean "just" and "left" can be a verb.
_WORDS_BEFORE_DIRECTION = parse_words('bottom far lower on the to top upper')


def _propose_spatial_edits(tokens: TokenizedText) -> Iterator[Replacement]:
    for start, stop, [relation] in tokens.find_phrases(_RELATIONS):
        if tokens[start - 1] not in _RELATION_BLOCKERS and _starts_anchor(tokens, stop):
            # Inverting "the zebra behind the other zebra" describes the other zebra.
            has_peer = len({category for category, *_ in tokens.mentions}) < len(tokens.mentions)
            has_peer |= not {'other', 'another'}.isdisjoint(tokens.words)
            is_generic = tokens.is_generic_without(start, stop)
            if not (is_generic and has_peer):
                yield from tokens.replace_span(start, stop, relation, matches_distractor=is_generic)
    for start, stop, [antonym] in tokens.find_phrases(_POSITION_ANTONYMS):
        if antonym in HORIZONTAL_DIRECTIONS and tokens[start - 1] not in _WORDS_BEFORE_DIRECTION:
            continue
        if not tokens.is_generic_without(start, stop):
            yield from tokens.replace_span(start, stop, antonym)


def _starts_anchor(tokens: TokenizedText, index: int) -> bool:
    """Return whether the name of another object starts at `index`, unlike in "near the top"."""
    if tokens[index] in ('her', 'his', 'its', 'their'):
        return False
    if tokens[index] in DETERMINERS:
        return tokens[index + 1].isalnum() and tokens[index + 1] not in POSITIONS
    return tokens.get_category(index) is not None


# Fine-grained edits: "a man wearing glasses" becomes "a man without glasses".

_WEARABLES = parse_words("""
    apron backpack bandana beard cap collar eyeglasses glasses gloves goggles hat headband helmet
    moustache mustache necklace ponytail saddle scarf sunglasses tie watch
""")
_NEGATIONS = parse_substitutions('wearing with > without')
_ACCESSORIES = parse_substitutions("""
    hat cap baseball_cap baseball_hat beanie helmet > scarf mask; scarf tie necktie > helmet mask;
    glasses sunglasses eyeglasses goggles > headphones; gloves > headphones;
    beard mustache moustache > ponytail; ponytail > beard; boots > sandals; sneakers shoes > skates;
    stripes > polka_dots; sprinkles > nuts
""")
_DETAILS = parse_substitutions("""
    striped stripped > plaid floral; plaid checkered checked > floral striped;
    floral flowered > plaid striped; long_hair > short_hair; short_hair > long_hair;
    curly_hair > straight_hair; long_sleeve > short_sleeve; short_sleeve > long_sleeve;
    long_sleeved > short_sleeved; short_sleeved sleeveless > long_sleeved; bald > long-haired;
    mouth_open > mouth_closed; eyes_closed > eyes_open; smiling laughing > crying
""")
#: Counts only increase, because an image with three objects also contains two.
_COUNTS = parse_substitutions('two > five; three > six; four > seven')
_COUNT_BLOCKERS = parse_words('number of other the these those')
#: Added to the last digit of a printed number, modulo 10.
_LAST_DIGIT_OFFSET = 3


def _propose_fine_grained_edits(tokens: TokenizedText) -> Iterator[Replacement]:
    for start, stop, [negation] in tokens.find_phrases(_NEGATIONS):
        noun_index = stop + (tokens[stop] in ('a', 'an'))
        if (
            tokens[noun_index] in _WEARABLES
            and tokens[start - 1] not in AUXILIARIES | {'and'}
            and tokens.is_phrase_end(noun_index + 1)
            # "Without a hat and a coat" would negate the coat too.
            and tokens[noun_index + 1] not in ('and', ',')
        ):
            is_generic = tokens.is_generic_without(start, noun_index + 1)
            yield from tokens.replace_span(start, stop, negation, matches_distractor=is_generic)
    # Without a person, "glasses" and "cap" are usually not accessories.
    has_person = any(mention.category == 'person' for mention in tokens.mentions)
    for start, stop, substitutes in tokens.find_phrases(_ACCESSORIES):
        is_pattern = tokens[start] in ('stripes', 'sprinkles')
        is_compound = tokens[start - 1] in ('bow', 'cowboy', 'eye', 'neck', 'sun', 'wine')
        if (has_person or is_pattern) and not is_compound and tokens.is_phrase_end(stop):
            yield from tokens.replace_span(start, stop, *substitutes)
    for start, stop, substitutes in tokens.find_phrases(_DETAILS):
        yield from tokens.replace_span(start, stop, *substitutes)
    for start, stop, [count] in tokens.find_phrases(_COUNTS):
        if tokens[start - 1] not in _COUNT_BLOCKERS and not tokens.is_phrase_end(stop):
            yield from tokens.replace_span(start, stop, count)
    for index, word in enumerate(tokens.words):
        is_printed_number = tokens[index - 1] in ('number', 'numbered', 'numbers', '#')
        if is_printed_number and word.isascii() and word.isdigit():
            last_digit = (int(word[-1]) + _LAST_DIGIT_OFFSET) % 10
            yield from tokens.replace_span(index, index + 1, f'{word[:-1]}{last_digit}')


#: The function that proposes the replacements of each kind of edit.
EDIT_RULES = {
    'noun': _propose_noun_edits,
    'attribute': _propose_attribute_edits,
    'spatial': _propose_spatial_edits,
    'fine-grained': _propose_fine_grained_edits,
}
