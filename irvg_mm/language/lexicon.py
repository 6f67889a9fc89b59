"""Shared lowercase word lists and noun inflection.

Most lists are sets, whose order differs between processes: sort one before sampling from it.
"""

import re

#: Maps a lowercase phrase to its substitutes.
Substitutions = dict[str, tuple[str, ...]]

WORD_PATTERN = re.compile(r'[^\W_]+')


def parse_words(words: str) -> frozenset[str]:
    """Split the whitespace-separated `words` into a set."""
    return frozenset(words.split())


def parse_phrase_groups(groups: str) -> list[tuple[str, ...]]:
    """Parse `groups`, in which ";" ends a group and "_" joins the words of a phrase."""
    return [tuple(name.replace('_', ' ') for name in group.split()) for group in groups.split(';')]


def parse_substitutions(rules: str) -> Substitutions:
    """Parse `rules` of the form "phrase phrase > substitute substitute;"."""
    return {
        phrase: group[group.index('>') + 1 :]
        for group in parse_phrase_groups(rules)
        for phrase in group[: group.index('>')]
    }


COLORS = parse_words("""
    amber aqua beige black blond blonde blue bronze brown burgundy cream crimson cyan gold golden
    gray green grey khaki lavender lime magenta maroon navy olive orange peach pink purple red
    silver tan teal turquoise violet white yellow
""")

OPPOSITE_DIRECTIONS = {'left': 'right', 'right': 'left', 'top': 'bottom', 'bottom': 'top'}
DIRECTIONS = tuple(OPPOSITE_DIRECTIONS)
HORIZONTAL_DIRECTIONS = ('left', 'right')
#: The words that both the label parser and the model's parser map to each image position.
POSITION_SYNONYMS = {
    'left': ('left', 'leftmost'),
    'right': ('right', 'rightmost'),
    'top': ('top', 'topmost', 'upper'),
    'bottom': ('bottom', 'lower'),
    'middle': ('middle', 'center', 'centre'),
}
#: Maps each form of "left" and "right" to its form after a horizontal flip.
FLIPPED_WORDS = {
    direction + suffix: OPPOSITE_DIRECTIONS[direction] + suffix
    for direction in HORIZONTAL_DIRECTIONS
    for suffix in ('', *sorted(parse_words('est hand handed hander ish most side ward wards y')))
}
#: Image positions, used both as adjectives ("top shelf") and as nouns ("at the top").
POSITIONS = frozenset(FLIPPED_WORDS) | parse_words("""
    back background bottom bottommost center central centre foreground front frontmost lower mid
    middle rear top topmost upper uppermost
""")

#: `NUMBER_WORDS[n - 1]` and `ORDINAL_WORDS[n - 1]` spell the number n.
[NUMBER_WORDS, ORDINAL_WORDS] = parse_phrase_groups("""
    one two three four five six seven eight nine ten;
    first second third fourth fifth sixth seventh eighth ninth tenth
""")
ORDINALS = frozenset({*ORDINAL_WORDS, 'last'})
#: Quantifiers that take a singular noun and also hold for a single object.
DISTRIBUTIVE_QUANTIFIERS = ('every', 'each')
QUANTIFIERS = parse_words('all both two three four five six').union(DISTRIBUTIVE_QUANTIFIERS)

ARTICLES = parse_words('a an the')
DETERMINERS = ARTICLES | parse_words('this that his her its their some another')
#: Prepositions, conjunctions and relative pronouns.
CONNECTIVES = parse_words("""
    above across against along and around as at atop behind below beneath beside besides between but
    by for from in infront inside into near next of off on onto out outside over through to toward
    towards under underneath up down where which while who whose with without
""")
COPULAS = parse_words("am are be been being is was were 'm 're")
AUXILIARIES = COPULAS | parse_words("did do does had has have having 'd 've")
#: Present-tense verbs that are never nouns, unlike "catch" or "stands".
VERBS = parse_words("""
    appear appears carries carry contain contains eat eats get gets go goes hangs holds kneels leans
    looks make makes prepares pulls reaches read reads say says see seem seems sees sit sits sleeps
    take takes tell think want wear wears
""")

_IRREGULAR_PLURALS = dict(
    pair.split('>')
    for pair in parse_words("""
        bacterium>bacteria cactus>cacti child>children foot>feet fungus>fungi goose>geese
        larva>larvae louse>lice mouse>mice nucleus>nuclei ox>oxen person>people quiz>quizzes
        stomach>stomachs tooth>teeth vertebra>vertebrae
    """)
)
#: Pairs of a suffix pattern and its replacement. The first match applies.
_PLURAL_SUFFIX_RULES = (
    (r'(fish|sheep|deer|craft|bison|moose|salmon|trout|cod|swine|species|series)', r'\1'),
    (r'(human|german|roman|ottoman|caiman|shaman|talisman|doberman)', r'\1s'),
    (r'man', 'men'),
    (r'person', 'people'),
    (r'(kni|wi)fe', r'\1ves'),
    (r'(cal|hal|el|wol|lea|loa|scar|hoo|thie)f', r'\1ves'),
    (r'(tomato|potato|mango|mosquito|buffalo|hero|domino|torpedo|volcano)', r'\1es'),
    (r'sis', 'ses'),
    (r'([^aeiou])y', r'\1ies'),
    (r'(s|x|z|ch|sh)', r'\1es'),
)
_UNCOUNTABLE_NOUNS = frozenset(_IRREGULAR_PLURALS.values()) | parse_words("""
    baggage blood bread broccoli cardboard cattle clothing corn corrosion damage debris dirt
    equipment food footwear furniture garbage grass hair litter luggage men metal mud plastic rice
    rubbish rust sand sky smoke snow soil spinach traffic trash vegetation waste water women wood
""")
_PLURAL_SUFFIX_PATTERN = re.compile(r'(?<!len)(?<!\bga)(?<!canva)(?<![su])(?<!si)s$')
#: These follow the head noun wherever they occur: "bottle of water".
_NAME_PREPOSITIONS = parse_words('at for in of on with without')
#: These follow the head noun only as the last word: "arrow left", but "pick up truck".
_TRAILING_MODIFIERS = POSITIONS | parse_words('down off up')


def pluralize(name: str) -> str:
    """Return the plural of the lowercase noun phrase `name`."""
    prefix, head_noun, suffix = _split_at_head_noun(name)
    return ' '.join([*prefix, _pluralize_word(head_noun), *suffix])


def find_singular_forms(name: str) -> list[str]:
    """Return every string whose regular plural is `name`: "boxe" and "box" for "boxes"."""
    stems = name[:-1], name[:-2], f'{name[:-3]}y'
    return [stem for stem in stems if stem.strip() and pluralize(stem) == name]


def is_countable(name: str) -> bool:
    """Return whether `name` is a singular count noun, unlike "skis", "rust" or "no helmet"."""
    prefix, noun, _ = _split_at_head_noun(name)
    is_word = len(noun) > 1 and noun.isascii() and noun.replace('-', '').isalpha()
    is_state = prefix[:1] in (['no'], ['not'], ['without'], ['with']) or noun.startswith('no-')
    return is_word and not (
        is_state or noun in _UNCOUNTABLE_NOUNS or _PLURAL_SUFFIX_PATTERN.search(noun)
    )


def _split_at_head_noun(name: str) -> tuple[list[str], str, list[str]]:
    """Return the words before the head noun of `name`, that noun, and the words after it."""
    words = name.split(' ')
    default_stop = len(words) - (len(words) > 1 and words[-1] in _TRAILING_MODIFIERS)
    stop = next((i for i in range(1, len(words)) if words[i] in _NAME_PREPOSITIONS), default_stop)
    return words[: stop - 1], words[stop - 1], words[stop:]


def _pluralize_word(word: str) -> str:
    if word in _IRREGULAR_PLURALS:
        return _IRREGULAR_PLURALS[word]
    for suffix, replacement in _PLURAL_SUFFIX_RULES:
        plural, match_count = re.subn(f'{suffix}$', replacement, word)
        if match_count:
            return plural
    return word + 's'
