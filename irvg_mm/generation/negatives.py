"""Generate one false alarm for each positive, in an image whose annotations refute it.

A positive's text is transferred to another image, or its direction is reversed. Positives and
false alarms thus share their templates, categories and colors, so the text leaks no label.
"""

from collections.abc import Iterator, Sequence
from itertools import chain, cycle, islice
from random import Random
from typing import NamedTuple

from irvg_mm.generation.labeled_scene import LabeledScene
from irvg_mm.generation.positives import Positive
from irvg_mm.generation.predicates import Predicate
from irvg_mm.generation.templates import fill_template
from irvg_mm.language.class_names import can_modify
from irvg_mm.language.expression_index import normalize_text
from irvg_mm.language.lexicon import HORIZONTAL_DIRECTIONS, OPPOSITE_DIRECTIONS
from irvg_mm.utils.colors import COLOR_NAMES

_MAX_ATTEMPTS = 40
_HARD_NEGATIVE_PROBABILITY = 0.85
_REVERSE_DIRECTION_PROBABILITY = 0.7

_Proposals = Iterator[tuple[LabeledScene, Predicate]]


class FalseAlarm(NamedTuple):
    """A false expression of some `kind`.

    `source_text` is the most similar positive of the same image, or else the transferred text.
    """

    predicate: Predicate
    text: str
    kind: str
    source_text: str


def refute_predicate(predicate: Predicate, scene: LabeledScene) -> str | None:
    """Return the kind of false alarm that `predicate` is in `scene`, or None if it can be true."""
    category, anchor = predicate.category, predicate.anchor
    if predicate.target_count != 1 and category not in scene.vocabulary.countable:
        return None
    if not (can_modify(predicate.value, category) and scene.has_reliable_count(category)):
        return None
    if category not in scene.objects:
        return 'noun'
    if anchor and not (scene.get_unique_object(anchor) and scene.has_reliable_count(anchor)):
        return None
    resolution = scene.resolve(predicate)
    if resolution.refutes(predicate.rank):
        return 'attribute' if predicate.family == 'colour' else 'spatial'
    return 'count' if resolution.refutes(predicate.target_count) else None


def generate_false_alarms(
    positives: dict[LabeledScene, list[Positive]], max_count: int, rng: Random
) -> dict[LabeledScene, list[FalseAlarm]]:
    """Generate up to one false alarm for each of `positives`, and `max_count` per scene."""
    proposer = _NegativeProposer(positives, rng)
    by_text: dict[LabeledScene, dict[str, FalseAlarm]] = {scene: {} for scene in positives}
    # Different predicates can share a text: an absent "tophat", and the "top hat" of two hats.
    true_texts = {
        scene: {normalize_text(positive.text) for positive in positives[scene]}
        for scene in positives
    }
    sources = [(scene, positive) for scene in positives for positive in positives[scene]]
    rng.shuffle(sources)
    for source_scene, source in sources:
        for scene, predicate in proposer.propose(source_scene, source.predicate):
            if len(by_text[scene]) >= max_count or not (kind := refute_predicate(predicate, scene)):
                continue
            text = fill_template(source.template, predicate)
            if text not in by_text[scene] and normalize_text(text) not in true_texts[scene]:
                if scene is not source_scene:
                    source = _find_most_similar(predicate, positives[scene]) or source
                by_text[scene][text] = FalseAlarm(predicate, text, kind, source.text)
                break
    return {scene: list(false_alarms.values()) for scene, false_alarms in by_text.items()}


def transfer_false_alarm(
    scene: LabeledScene, positives: Sequence[Positive], rng: Random
) -> list[FalseAlarm]:
    """Return at most one of `positives` that is false in `scene`, for a scene with no record."""
    for positive in rng.sample(positives, min(len(positives), _MAX_ATTEMPTS)):
        if kind := refute_predicate(positive.predicate, scene):
            return [FalseAlarm(positive.predicate, positive.text, kind, positive.text)]
    return []


class _NegativeProposer:
    """Proposes (scene, predicate) pairs that may be false, usually hard negatives first."""

    def __init__(self, positives: dict[LabeledScene, list[Positive]], rng: Random) -> None:
        self._rng = rng
        self._categories = [positive.predicate.category for positive in chain(*positives.values())]
        self._scenes_with: dict[str, list[LabeledScene]] = {}
        self._scenes_without: dict[str, list[LabeledScene]] = {}
        for scene in positives:
            for category in scene.objects:
                self._scenes_with.setdefault(category, []).append(scene)
            for category in sorted(scene.annotations.negative_categories or ()):
                self._scenes_without.setdefault(category, []).append(scene)
        # Scenes without boxes come first, since they have no other source of records.
        scenes = rng.sample(list(positives), len(positives))
        self._scene_cycle = cycle(sorted(scenes, key=lambda scene: bool(scene.objects)))

    def propose(self, source_scene: LabeledScene, predicate: Predicate) -> _Proposals:
        strategies = [self._propose_hard(source_scene, predicate), self._propose_easy(predicate)]
        if self._rng.random() > _HARD_NEGATIVE_PROBABILITY:
            strategies.reverse()
        return chain(*strategies, self._propose_edits(source_scene, predicate))

    def _propose_hard(self, source_scene: LabeledScene, predicate: Predicate) -> _Proposals:
        """Propose scenes that contain the category, so that only a modifier can be false."""
        family, category, value, rank, anchor, target_count = predicate
        if (family in ('name', 'size') and target_count < 2) or rank == 1:
            return
        if value in HORIZONTAL_DIRECTIONS and self._rng.random() < _REVERSE_DIRECTION_PROBABILITY:
            yield source_scene, predicate._replace(value=OPPOSITE_DIRECTIONS[value])
        scenes = min((self._scenes_with[name] for name in (category, anchor) if name), key=len)
        for scene in self._sample_lazily(scenes):
            if category in scene.objects:
                yield scene, predicate

    def _propose_easy(self, predicate: Predicate) -> _Proposals:
        scenes = chain(
            # If the anchor is present, only the subject makes the text false.
            self._sample_lazily(self._scenes_with.get(predicate.anchor, [])),
            self._sample_lazily(self._scenes_without.get(predicate.category, [])),
            islice(self._scene_cycle, _MAX_ATTEMPTS),
        )
        return ((scene, predicate) for scene in scenes)

    def _propose_edits(self, scene: LabeledScene, predicate: Predicate) -> _Proposals:
        """Change the color or category, as a fallback for datasets with very few images."""
        if not scene.is_exhaustive(predicate.category):
            return
        if predicate.family == 'colour':
            colors = self._sample_lazily(COLOR_NAMES)
            yield from ((scene, predicate._replace(value=color)) for color in colors)
        else:
            for category in self._sample_lazily(self._categories):
                if category != predicate.anchor:
                    yield scene, predicate._replace(category=category)

    def _sample_lazily[T](self, population: Sequence[T]) -> Iterator[T]:
        """Yield up to `_MAX_ATTEMPTS` samples on demand, since an early one usually succeeds."""
        if len(population) <= _MAX_ATTEMPTS:
            yield from self._rng.sample(population, len(population))
        else:
            yield from (self._rng.choice(population) for _ in range(_MAX_ATTEMPTS))


def _find_most_similar(predicate: Predicate, positives: list[Positive]) -> Positive | None:
    def compute_similarity(positive: Positive) -> tuple[bool, bool]:
        other = positive.predicate
        return other.category == predicate.category, other.family == predicate.family

    return max(positives, key=compute_similarity, default=None)
