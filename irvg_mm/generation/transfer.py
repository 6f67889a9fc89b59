"""Transfer human-written expressions, whose images are unavailable, to similar annotated objects.

The labels are noisy: nothing verifies that "the man with a beard" has one. They supervise phrasing,
the typical position and size of a target, and which words to ignore. Positives and false alarms
use the same texts, so style leaks no label.
"""

import random
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from irvg_mm.errors import InputError
from irvg_mm.generation.labeled_scene import normalize_box
from irvg_mm.language.categories import COCO_CATEGORIES, get_confusable_categories
from irvg_mm.language.parser import RANKED_POSITIONS, TargetDescription, parse_target_description
from irvg_mm.records import Record
from irvg_mm.records.coco import AnnotatedImage
from irvg_mm.records.photos import read_photo
from irvg_mm.utils.colors import (
    COLOR_NAMES,
    classify_pixel_colors,
    compute_color_fractions,
    crop_region,
    get_color_region,
)

_MIN_TARGET_AREA = 0.012  # of the image
_MIN_DISTRACTOR_AREA_RATIO = 0.3  # of the target's area
_RANK_MARGIN = 0.02

# Factors of a candidate's sampling weight.
_BOX_STD = np.array([0.13, 0.18, 0.2, 0.22])  # of a Gaussian around the source's cxcywh box
_OTHER_CATEGORY_WEIGHT = 0.05
_MISSING_CONTEXT_WEIGHT = 0.03
#: Of two positions, as in "top left", one often holds only approximately.
_WRONG_RANK_WEIGHT, _WRONG_PARTIAL_RANK_WEIGHT = 0.02, 0.15
_COLOR_BASE_WEIGHT, _COLOR_FRACTION_WEIGHT = 0.3, 2
_DISTRACTOR_WEIGHT = 4.0  # people mostly describe objects that have a distractor
_MIN_TOTAL_WEIGHT = 1e-4

#: Measured colors often differ from those that people name, so some texts keep their color.
_KEEP_COLOR_PROBABILITY = 0.2
#: People name a small saturated region more often than a large unsaturated one.
_COLOR_SALIENCE = [{'grey': 0.25, 'brown': 0.25, 'black': 0.6}.get(name, 1) for name in COLOR_NAMES]
_MIN_COLOR_WEIGHT = 1e-6
_ABSENT_COLOR_MAX_FRACTION = 0.01
_HARD_NEGATIVE_PROBABILITY, _COLOR_EDIT_PROBABILITY, _SWAP_PROBABILITY = 0.15, 0.7, 0.7
_MAX_SWAP_ATTEMPTS = 20


class SourceExpression(NamedTuple):
    """A parsed expression, and the normalized (4,) box that it was written for."""

    description: TargetDescription
    box_cxcywh: np.ndarray


class TargetCandidate(NamedTuple):
    """An annotated object that can receive an expression.

    Attributes:
        record: Its image and box, with an empty text.
        box_cxcywh: Its normalized box, (4,).
        num_distractors: The number of other objects of its category that are not much smaller.
        position_ranks: For each of `RANKED_POSITIONS`, how many distractors lie further that way.
        context_mask: For each COCO category, whether an instance is a distractor, or is closer
            to this object than to any distractor.
        color_fractions: For each of `COLOR_NAMES`, its fraction of the object's color region.
        max_color_fractions: The maximum of `color_fractions` over its category in the image.
    """

    record: Record
    category: str
    box_cxcywh: np.ndarray
    num_distractors: int
    position_ranks: np.ndarray
    context_mask: np.ndarray
    color_fractions: np.ndarray
    max_color_fractions: np.ndarray


def parse_source_expression(record: Record) -> SourceExpression:
    """Parse `record`, which needs one box and the image size, but not the image itself."""
    if not (record.width and record.height and len(record.boxes or ()) == 1):
        raise InputError(f'{record.location}: a source text needs one box, "width" and "height"')
    box_xyxy = np.array(record.boxes) / np.array([record.width, record.height] * 2)
    description = parse_target_description(record.text, COLOR_NAMES)
    return SourceExpression(description, _convert_to_cxcywh(box_xyxy)[0])


def extract_candidates(annotations: AnnotatedImage, image_path: Path) -> list[TargetCandidate]:
    """Return the large non-crowd objects in the `annotations` of the image at `image_path`."""
    color_map = classify_pixel_colors(read_photo(image_path))
    height, width = color_map.shape
    instances = [instance for instance in annotations.instances if not instance.is_crowd]
    categories = np.array([instance.category for instance in instances])
    boxes_xyxy = [normalize_box(instance.box, (width, height)) for instance in instances]
    boxes = _convert_to_cxcywh(np.array(boxes_xyxy).reshape(-1, 4))
    areas = boxes[:, 2] * boxes[:, 3]
    regions = (
        crop_region(color_map, box, get_color_region(category))
        for box, category in zip(boxes_xyxy, categories, strict=True)
    )
    color_fractions = np.array([*map(compute_color_fractions, regions)])
    position_scores = _compute_position_scores(boxes)
    candidates = []
    for index in np.flatnonzero(areas >= _MIN_TARGET_AREA).tolist():
        same_category = categories == categories[index]
        group = np.flatnonzero(same_category & (areas >= _MIN_DISTRACTOR_AREA_RATIO * areas[index]))
        candidate = TargetCandidate(
            record=Record(str(image_path), '', (instances[index].box,), width, height),
            category=instances[index].category,
            box_cxcywh=boxes[index],
            num_distractors=len(group) - 1,
            position_ranks=(position_scores[group] > position_scores[index] + _RANK_MARGIN).sum(0),
            context_mask=_compute_context_mask(index, group, boxes[:, :2], categories.tolist()),
            color_fractions=color_fractions[index],
            max_color_fractions=color_fractions[same_category].max(0),
        )
        candidates.append(candidate)
    return candidates


def _convert_to_cxcywh(boxes_xyxy: np.ndarray) -> np.ndarray:
    top_left, bottom_right = boxes_xyxy[:, :2], boxes_xyxy[:, 2:]
    return np.hstack([(top_left + bottom_right) / 2, bottom_right - top_left])


def _compute_position_scores(boxes_cxcywh: np.ndarray) -> np.ndarray:
    """Score (N, 4) boxes for each of `RANKED_POSITIONS`. Higher is further in that direction."""
    x, y, width, height = boxes_cxcywh.T
    # An object that is lower and larger in the image is closer to the camera.
    proximity = y + height / 2 + np.sqrt(width * height)
    return np.stack([-x, x, -y, y, proximity, -proximity, -abs(x - 0.5)], -1)


def _compute_context_mask(
    index: int, group: np.ndarray, centers: np.ndarray, categories: Sequence[str]
) -> np.ndarray:
    """Return `context_mask` for object `index`, which with its distractors forms `group`."""
    mask = np.zeros(len(COCO_CATEGORIES), bool)
    for other, category in enumerate(categories):
        distances = np.linalg.norm(centers[group] - centers[other], axis=1)
        if other != index and (other in group or group[distances.argmin()] == index):
            mask[COCO_CATEGORIES.index(category)] = True
    return mask


class TransferSampler:
    """Samples a target and a false alarm for each source expression.

    Args:
        candidates: The objects that can become targets.
        categories_by_image: All categories in each image, including crowds and small objects.
        rng: The only source of randomness.
    """

    def __init__(
        self,
        candidates: Sequence[TargetCandidate],
        categories_by_image: Mapping[str, frozenset[str]],
        rng: random.Random,
    ) -> None:
        self._candidates, self._rng = candidates, rng
        self._categories_by_image = categories_by_image
        self._images = list(categories_by_image)
        self._labels = np.array([COCO_CATEGORIES.index(item.category) for item in candidates])
        self._boxes = np.array([candidate.box_cxcywh for candidate in candidates])
        self._position_ranks = np.array([candidate.position_ranks for candidate in candidates])
        self._context_masks = np.array([candidate.context_mask for candidate in candidates])
        self._color_fractions = np.array([candidate.color_fractions for candidate in candidates])
        has_distractor = [candidate.num_distractors > 0 for candidate in candidates]
        self._priors = np.where(has_distractor, _DISTRACTOR_WEIGHT, 1)
        self._use_counts = np.ones(len(candidates))

    def sample_records(self, source: SourceExpression) -> Iterator[Record]:
        """Yield a positive for `source` if any candidate matches it, and usually a false alarm."""
        description, weights = source.description, self._compute_weights(source)
        if weights.sum() < _MIN_TOTAL_WEIGHT:
            return
        [index] = self._rng.choices(range(len(weights)), cum_weights=weights.cumsum().tolist())
        self._use_counts[index] += 1
        target = self._candidates[index]
        text = _rewrite_text(description, target.category, self._sample_color(description, target))
        yield replace(target.record, text=text)
        if self._rng.random() < _HARD_NEGATIVE_PROBABILITY:
            yield from self._sample_hard_negative(description, target, text)
        elif self._rng.random() < _SWAP_PROBABILITY:
            categories = (target.category,) if description.subject else description.categories
            yield from self.sample_swap(text, categories)

    def sample_swap(self, text: str, categories: Sequence[str]) -> Iterator[Record]:
        """Yield at most one record of `text`, in an image with nothing similar to `categories`."""
        if len(categories) < len(COCO_CATEGORIES):
            confusables = frozenset().union(*map(get_confusable_categories, categories))
            for image in self._rng.choices(self._images, k=_MAX_SWAP_ATTEMPTS):
                if confusables.isdisjoint(self._categories_by_image[image]):
                    yield Record(image, text, (), kind='swap')
                    return

    def _compute_weights(self, source: SourceExpression) -> np.ndarray:
        _, subject, categories, ranks, context, color = source.description
        labels = [COCO_CATEGORIES.index(category) for category in categories]
        can_replace_noun = subject and 'person' not in categories and not context
        is_not_person = self._labels != COCO_CATEGORIES.index('person')
        other_weights = _OTHER_CATEGORY_WEIGHT * is_not_person if can_replace_noun else 0.0
        weights = np.where(np.isin(self._labels, labels), 1.0, other_weights)
        weights *= np.exp(-(((self._boxes - source.box_cxcywh) / _BOX_STD) ** 2).sum(1) / 2)
        wrong_rank_weight = _WRONG_PARTIAL_RANK_WEIGHT if len(ranks) > 1 else _WRONG_RANK_WEIGHT
        for position, rank in ranks.items():
            has_rank = self._position_ranks[:, RANKED_POSITIONS.index(position)] == rank
            weights *= np.where(has_rank, 1.0, wrong_rank_weight)
        for category in context:
            has_context = self._context_masks[:, COCO_CATEGORIES.index(category)]
            weights *= np.where(has_context, 1.0, _MISSING_CONTEXT_WEIGHT)
        if color:
            fractions = self._color_fractions[:, COLOR_NAMES.index(color.name)]
            weights *= _COLOR_BASE_WEIGHT + _COLOR_FRACTION_WEIGHT * fractions
        return weights * self._priors / self._use_counts**0.5

    def _sample_color(self, description: TargetDescription, target: TargetCandidate) -> str | None:
        """Sample a color of `target` to replace the text's, or return None to keep that one."""
        if not description.color or self._rng.random() < _KEEP_COLOR_PROBABILITY:
            return None
        weights = (target.color_fractions * _COLOR_SALIENCE) ** 2 + _MIN_COLOR_WEIGHT
        [color] = self._rng.choices(COLOR_NAMES, weights)
        return None if color == description.color.name else color

    def _sample_hard_negative(
        self, description: TargetDescription, target: TargetCandidate, source_text: str
    ) -> Iterator[Record]:
        """Change the color or the noun to one that is absent from the image of `target`."""
        image = target.record.image
        is_absent = target.max_color_fractions < _ABSENT_COLOR_MAX_FRACTION
        absent_colors = [COLOR_NAMES[index] for index in np.flatnonzero(is_absent)]
        if description.color and absent_colors and self._rng.random() < _COLOR_EDIT_PROBABILITY:
            color = self._rng.choice(absent_colors)
            text, kind = _rewrite_text(description, target.category, color), 'attribute'
        elif description.subject:
            category = self._rng.choice(self._candidates).category
            if get_confusable_categories(category) & self._categories_by_image[image]:
                return
            text, kind = _rewrite_text(description, category, color=None), 'noun'
        else:
            return
        yield Record(image, text, (), kind=kind, extra={'source_text': source_text})


def _rewrite_text(description: TargetDescription, category: str, color: str | None) -> str:
    """Put `category` and `color` into the text of `description`, correcting "a" and "an"."""
    replacements = []
    if description.color and color:
        replacements.append((description.color.start, description.color.end, color))
    if description.subject and description.subject.category != category:
        replacements.append((description.subject.start, description.subject.end, category))
    text = description.text
    for start, end, word in sorted(replacements, reverse=True):
        article = 'an ' if word[0] in 'aeiou' else 'a '
        text = re.sub(r'\ban? $', article, text[:start]) + word + text[end:]
    return text
