"""Find mentions of COCO categories in a text, from word lists fast enough for a data loader."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from irvg_mm.language.lexicon import (
    AUXILIARIES,
    ORDINALS,
    POSITIONS,
    VERBS,
    parse_phrase_groups,
    parse_words,
    pluralize,
)

#: Entries of the form "category: synonym synonym;" in COCO's order. "_" joins a phrase.
_SYNONYM_TABLE = """
    person: adult athlete baby baker batter biker boarder boy bride brunette catcher chef chick
      child coach cook cop cowboy customer cyclist dad daughter doctor driver dude father fellow
      female fireman friend gal gentleman girl goalie grandma grandpa groom guy hitter human infant
      jockey kid lady male man mom mother motorcyclist officer passenger pedestrian photographer
      pitcher player policeman ref referee rider runner skateboarder skater skier skiier snowboarder
      soldier son spectator student surfer teen teenager toddler ump umpire waiter waitress woman
      worker;
    bicycle: bike cycle; car: automobile cab hatchback jeep minivan sedan suv taxi van;
    motorcycle: dirt_bike harley moped motocycle motor_bike motor_cycle motorbike motorcyle scooter;
    airplane: aeroplane air_plane aircraft airliner biplane jet plane;
    bus: double_decker minibus schoolbus; train: locomotive train_car train_engine tram trolley;
    truck: fire_engine firetruck lorry pick_up_truck pickup semi;
    boat: canoe ferry kayak sailboat ship yacht;
    traffic light: signal_light stop_light stoplight traffic_signal; fire hydrant: hydrant;
    stop sign:; parking meter: meter; bench:;
    bird: duck eagle flamingo goose hen ostrich owl parrot pelican penguin pigeon rooster seagull
      swan;
    cat: kitten kitty; dog: bulldog doggie doggy poodle pup puppy; horse: colt foal pony;
    sheep: ewe goat lamb ram; cow: bull calf cattle ox; elephant:; bear: cub grizzly panda; zebra:;
    giraffe: girafe girafee giraff giraffee girrafe girraffe; backpack: back_pack bookbag rucksack;
    umbrella: parasol; handbag: bag hand_bag purse; tie: bowtie necktie;
    suitcase: baggage briefcase luggage luggage_bag suit_case; frisbee: disc frisby;
    skis: ski skiis; snowboard: snow_board;
    sports ball: ball baseball basketball football volleyball; kite:; baseball bat: bat;
    baseball glove: mitt; skateboard: skate_board; surfboard: surf_board;
    tennis racket: racket racquet raquet tennis_racquet; bottle: jar;
    wine glass: glass_of_wine goblet wineglass; cup: glass mug teacup; fork:; knife:; spoon:;
    bowl:; banana:; apple:; sandwich: burger hamburger sandwhich sub; orange: tangerine;
    broccoli: broc broccolli brocoli brocolli; carrot:; hot dog: chili_dog corn_dog hotdog;
    pizza:; donut: doughnut; cake: cheesecake cup_cake cupcake;
    chair: armchair deckchair highchair recliner seat stool; couch: futon love_seat loveseat sofa;
    potted plant: flower_pot houseplant plant planter; bed: bunk mattress;
    dining table: desk table; toilet: toilet_bowl toilet_seat urinal;
    tv: computer_screen moniter monitor television tv_screen;
    laptop: computer lap_top laptop_computer macbook; mouse:; remote: controller wiimote;
    keyboard: key_board; cell phone: cellphone iphone phone smartphone; microwave: microwave_oven;
    oven: stove; toaster: toaster_oven; sink: basin; refrigerator: freezer fridge; book:; clock:;
    vase:; scissors: scissor shears;
    teddy bear: stuffed_animal stuffed_bear teddy teddybear toy_bear;
    hair drier: blow_dryer hair_dryer hairdryer; toothbrush: tooth_brush
"""
_SYNONYMS = {
    category.strip(): [synonym.replace('_', ' ') for synonym in synonyms.split()]
    for category, synonyms in (entry.split(':') for entry in _SYNONYM_TABLE.split(';'))
}
COCO_CATEGORIES = tuple(_SYNONYMS)
_CATEGORY_BY_PHRASE = {
    tuple(form.split()): category
    for category, synonyms in _SYNONYMS.items()
    for name in (category, *synonyms)
    for form in (name, pluralize(name))
    if form != 'glasses'
} | {('persons',): 'person', ('busses',): 'bus'}
_MAX_PHRASE_LENGTH = 3
_CONFUSABLE_GROUPS = parse_phrase_groups("""
    car truck bus; bus train; bicycle motorcycle; cup wine_glass bottle; cup bowl vase; bottle vase;
    vase potted_plant; chair couch bench; couch bed; bench dining_table; handbag backpack suitcase;
    bear teddy_bear; tv laptop; laptop keyboard; remote cell_phone; oven microwave toaster;
    sink toilet; skis snowboard; snowboard skateboard surfboard; fork knife spoon; knife scissors;
    sandwich hot_dog; cake donut; apple orange; cow sheep; cow horse; frisbee sports_ball;
    kite umbrella; baseball_bat tennis_racket
""")

TOKEN_PATTERN = re.compile(r'[^\W_]+|[,.;:]')
#: Partitive nouns, whose head noun follows "of": "a slice of pizza" refers to pizza.
PARTITIVES = parse_words("""
    bunch chunk couple group half image pair photo picture piece pieces pile portion reflection
    section set slice slices stack
""")
#: Tokens that end a noun phrase.
PHRASE_BOUNDARIES = (AUXILIARIES | VERBS).union(
    parse_words("""
        , . ; : above across against along around at atop behind below beneath beside between by for
        from held in infront inside into near next not of on onto outside over that to under
        underneath w what where which who whose with without
    """)
)
#: Words after which "orange" can be the fruit.
FRUIT_PREMODIFIERS = (POSITIONS | ORDINALS).union(
    parse_words('a an the of big cut half peeled sliced whole')
)
#: Words before which "orange" can be the fruit.
_FRUIT_POSTMODIFIERS = (
    PHRASE_BOUNDARIES | POSITIONS | PARTITIVES | parse_words('closest fruit nearest sitting wedge')
)
#: Person words that are modifiers before another category: "baby elephant".
_AGE_AND_SEX_WORDS = parse_words('adult baby child dad father female kid male mom mother')
#: A category name before one of these is only a modifier: "bus stop", "pizza box".
_COMPOUND_HEADS = parse_words("""
    board boots box cap cart case cloth container cover cutter diamond dock door field game gear
    goggles hat helmet holder jersey juice lift logo mat outfit pad paper park pattern pole poles
    print rack ramp shelf shop slope stand station stop store team tower track tracks uniform
""")


class Mention(NamedTuple):
    """A COCO `category`, and the character span `text[start:end]` that names it."""

    category: str
    start: int
    end: int


def get_confusable_categories(category: str) -> frozenset[str]:
    """Return `category` and the COCO categories that annotators often confuse with it."""
    groups = (group for group in _CONFUSABLE_GROUPS if category in group)
    return frozenset({category}).union(*groups)


def find_mentions(text: str) -> list[Mention]:
    """Return the mentions of COCO categories in `text`, in order.

    Synonyms, plurals and roles match ("sofas", "catcher"). A name that only modifies the next
    word does not ("baby elephant", "orange shirt", "bus stop").
    """
    tokens = list(TOKEN_PATTERN.finditer(text))
    return [
        Mention(category, tokens[start].start(), tokens[stop - 1].end())
        for category, start, stop in _find_category_spans([token[0].lower() for token in tokens])
    ]


def _find_category_spans(words: Sequence[str]) -> Iterator[tuple[str, int, int]]:
    """Yield the category and token range of each longest match that is not a modifier."""
    spans = []
    start = 0
    while start < len(words):
        for stop in range(min(start + _MAX_PHRASE_LENGTH, len(words)), start, -1):
            if category := _CATEGORY_BY_PHRASE.get(tuple(words[start:stop])):
                spans.append((category, start, stop))
                break
        start = stop
    span_starts = {start for _, start, _ in spans if words[start] != 'orange'}
    for category, start, stop in spans:
        next_word = words[stop] if stop < len(words) else '.'
        if words[stop - 1] == 'orange':
            is_head = _is_orange_fruit(words[max(start - 2, 0) : start], next_word)
        elif category == 'person' and words[start] not in _AGE_AND_SEX_WORDS:
            is_head = True
        else:
            is_head = stop not in span_starts and next_word not in _COMPOUND_HEADS
        if is_head:
            yield category, start, stop


def _is_orange_fruit(previous_words: Sequence[str], next_word: str) -> bool:
    """Return whether "orange" between these words is the fruit rather than the color."""
    return next_word in _FRUIT_POSTMODIFIERS and (
        not previous_words
        or (previous_words[-1] in FRUIT_PREMODIFIERS and previous_words[0] not in ('in', 'wearing'))
    )
