"""The in-memory dataset that every detection format is read into, and its category names."""

import os
import re
import shlex
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from irvg_mm.converters.base import INVERTED_BOX, ConversionSummary
from irvg_mm.converters.image_lookup import ImageFile, ImageMatcher, find_listed_images, list_files
from irvg_mm.converters.splits import filter_images_by_split
from irvg_mm.errors import InputError
from irvg_mm.language.class_names import format_category_name
from irvg_mm.language.lexicon import find_singular_forms, is_countable, parse_words
from irvg_mm.records.coco import AnnotatedImage, Instance, normalize_category_name
from irvg_mm.records.photos import IMAGE_SUFFIXES
from irvg_mm.records.schema import parse_string
from irvg_mm.utils.boxes import Box, enclose_points
from irvg_mm.utils.text import quote_value

_PLURAL_ONLY_NOUNS = parse_words("""
    binoculars clothes earphones eyeglasses glasses goggles headphones jeans overalls pants pliers
    scissors shorts skis stairs sunglasses tongs trousers tweezers
""")
# Plurals whose suffix is 'es' or 'ies', unlike "horses" and "cookies".
_ES_PLURAL = re.compile(r'(ss|x|ch|sh|\bbus|virus|lens|[at]to|mato|ngo)es$|(?<!cook)ies$')
_GLOSSED_NAME = re.compile(r'(.+?) ?\((.+)\)')


class Shape(NamedTuple):
    """A drawn shape. Shapes with the same `label` and `group_id` form one object.

    `box` is its enclosing xyxy box in pixels, or None for a point, a line or a tag. A tag says
    that the image contains `label`, and adds nothing if that has a box.
    """

    label: str
    box: Box | None
    group_id: str | None = None
    is_difficult: bool = False
    is_tag: bool = False


@dataclass
class Export:
    """A detection dataset that an annotation tool exported.

    Attributes:
        source: The path that the user passed, for messages.
        root: The directory that image names are relative to.
        categories: The labels as the export spells them, until `rename_categories` is called.
        images: The annotations. Boxes are xyxy in pixels of each image's declared size.
        image_files: The files that were found, by `AnnotatedImage.file_name`.
        unlabeled_names: The names of the images that have no label file.
        video_names: The video of each image that is a frame, by `AnnotatedImage.file_name`.
        inputs: The label files that were read.
        merged_group_count: The number of objects that were merged from several shapes.
        summary: Receives skipped items and notes.
    """

    source: Path
    root: Path
    categories: set[str] = field(default_factory=set)
    images: list[AnnotatedImage] = field(default_factory=list)
    image_files: dict[str, ImageFile] = field(default_factory=dict)
    unlabeled_names: set[str] = field(default_factory=set)
    video_names: dict[str, str] = field(default_factory=dict)
    inputs: list[Path] = field(default_factory=list)
    merged_group_count: int = 0
    summary: ConversionSummary = field(default_factory=ConversionSummary)

    def add_category(self, label: object) -> str:
        """Validate and register `label`, and return it."""
        self.categories.add(label := parse_string({'label': label}, 'label'))
        return label

    def add_image(
        self, image: AnnotatedImage, shapes: Sequence[Shape], path: Path | None = None
    ) -> None:
        """Add `image` with one instance per object in `shapes`. A `path` replaces its name."""
        if path:
            image.file_name = self._add_image_file(path)
        groups = defaultdict[Hashable, list[Shape]](list)
        for index, shape in enumerate(shapes):
            category = self.add_category(shape.label)
            groups[index if shape.group_id is None else (category, shape.group_id)].append(shape)
        boxed_labels = {shape.label for shape in shapes if shape.box}
        for group in groups.values():
            category, boxes = group[0].label, [shape.box for shape in group if shape.box]
            if boxes and all(x1 <= x2 and y1 <= y2 for x1, y1, x2, y2 in boxes):
                corners = [value for box in boxes for value in box]
                box = enclose_points(corners) if len(group) > 1 else boxes[0]
                self.merged_group_count += len(boxes) > 1
                image.instances.append(Instance(category, box, is_difficult=group[0].is_difficult))
            elif not (group[0].is_tag and category in boxed_labels):
                # The shape still marks an object, so the category's boxes are not exhaustive.
                image.not_exhaustive |= {category}
                kind = 'tag' if group[0].is_tag else 'shape'
                reason = INVERTED_BOX if boxes else f'{kind} without a box'
                self.summary.add_skipped(reason, image.file_name, category)
        self.images.append(image)

    def select_label_files(
        self,
        matcher: ImageMatcher,
        get_splits: Callable[[Path, str], Collection[str]],
        split: str | None,
        directories: Iterable[Path] = (),
    ) -> list[Path]:
        """Return the label files of `matcher` in `split`, and add or count the other images.

        `get_splits` maps a label directory and a stem to splits. The images of the label
        `directories` are included even if none of them has a label file.
        """
        matches = matcher.matches
        label_directories = {image.parent: path.parent for path, image in matches.items() if image}
        for directory in sorted(set(directories).difference(label_directories.values())):
            label_directories.setdefault(matcher.get_image_directory(directory), directory)
        labeled_images = set(filter(None, matches.values()))
        labeled_stems = {path.with_suffix('') for path in labeled_images}
        path_splits = [(path, get_splits(path.parent, path.stem)) for path in matches]
        # A directory above the export may hold anything, so it is not searched recursively.
        outer = sorted(label_directories.keys() & matcher.root.parents)
        roots = [matcher.image_root or matcher.root, *sorted(label_directories.keys() - outer)]
        outer_images = (path for d in outer for path in matcher.index.list_paths(d, IMAGE_SUFFIXES))
        for path in dict.fromkeys((*list_files(roots, IMAGE_SUFFIXES), *outer_images)):
            if path.parent not in label_directories:
                self.summary.add_skipped('image outside the labeled directories', path.name)
            elif path.with_suffix('') not in labeled_stems:
                path_splits.append((path, get_splits(label_directories[path.parent], path.stem)))
            elif path not in labeled_images:  # An a.png beside a labeled a.jpg is not empty.
                self.summary.add_skipped('image with the stem of a labeled image', path.name)
        paths = filter_images_by_split(path_splits, split, self.source, self.summary.notes)
        for name in (self._add_image_file(path) for path in paths if path not in matches):
            self.images.append(AnnotatedImage(name, None, None))
            self.unlabeled_names.add(name)
        return [path for path in paths if path in matches]

    def _add_image_file(self, path: Path) -> str:
        name = os.path.relpath(path, self.root)
        self.image_files[name] = ImageFile(path.parent, path.name)
        return name

    def find_image_files(
        self, names: Iterable[str], label_path: Path, image_root: Path | None
    ) -> None:
        """Find the image `names` that `label_path` lists, and count other images as skipped."""
        self.image_files = find_listed_images(names, label_path, image_root, self.summary.notes)
        listed_paths = {file.path for file in self.image_files.values()}
        for path in list_files(sorted({path.parent for path in listed_paths}), IMAGE_SUFFIXES):
            if path not in listed_paths:
                self.summary.add_skipped('unlisted image', path.name)

    def get_image_path(self, image: AnnotatedImage) -> Path | None:
        """Return the file of `image`, or None if it was not found."""
        file = self.image_files.get(image.file_name)
        return file.path if file else None


def rename_categories(export: Export, pairs: Sequence[str]) -> dict[str, str]:
    """Replace each label of `export` by its category name, and return that mapping.

    Labels share a name only if the OLD=NEW `pairs` of `--names` say so.
    """
    labels = {label: _normalize_label(label) for label in export.categories}
    old_names, renames = {name: name for name in labels.values()}, dict[str, str]()
    for pair in pairs:
        old, _, new = pair.rpartition('=')
        if not (old and (new := _normalize_label(new))):
            raise InputError(f'--names: expected OLD=NEW, got {quote_value(pair)}; quote spaces')
        old = _find_category(old, old_names, '--names', export.source)
        if renames.setdefault(old, parse_string({'--names': new}, '--names')) != new:
            raise InputError(f'--names: {quote_value(old)} is mapped to two names')
    kept = {normalize_category_name(name): name for name in sorted(old_names.keys() - renames)}
    for old, new in renames.items():  # With "puppy=dog", the puppies join the label "Dog".
        renames[old] = new if new in old_names else kept.get(normalize_category_name(new), new)
    names = _make_distinct_names({renames.get(name, name) for name in old_names}, export.source)
    name_map = {label: names[renames.get(name, name)] for label, name in labels.items()}
    export.categories, label_counts = set(names.values()), Counter(name_map.values())
    for image in export.images:
        image.instances = [
            instance._replace(category=name_map[instance.category]) for instance in image.instances
        ]
        image.not_exhaustive = frozenset(name_map[name] for name in image.not_exhaustive)
        if negatives := image.negative_categories:
            # A merged category is negative only if all of its labels are.
            counts = Counter(name_map[label] for label in negatives)
            image.negative_categories = frozenset(n for n in counts if counts[n] == label_counts[n])
    return {labels[label]: name for label, name in name_map.items()}


def _normalize_label(label: str) -> str:
    return ' '.join(unicodedata.normalize('NFC', label).split())


def _make_distinct_names(labels: set[str], source: Path) -> dict[str, str]:
    """Map each of `labels` to its most normalized spelling that is unique in an expression."""
    names, colliding = dict[str, str](), sorted(labels)
    for attempt in range(3):
        for label in colliding:
            qualified = _GLOSSED_NAME.sub(r'\2 \1', label)  # "apple (ripe)" becomes "ripe apple".
            spellings = map(normalize_category_name, (label, qualified))
            names[label] = (*spellings, qualified.replace('-', '_'))[attempt] or label
        counts = Counter(map(format_category_name, names.values()))
        colliding = [label for label in names if counts[format_category_name(names[label])] > 1]
    if colliding:
        raise InputError(f'{source}: {quote_value(colliding)} are too similar; pass --names')
    return names


def parse_partial_categories(
    values: Sequence[str], name_map: dict[str, str], source: Path
) -> frozenset[str]:
    """Return the new names of the categories in `--partly-labelled`, which may use old names."""
    requested = [name for name in map(_normalize_label, ','.join(values).split(',')) if name]
    aliases = name_map | {name: name for name in name_map.values()}
    if 'all' in map(str.lower, requested) and (len(requested) == 1 or 'all' not in aliases):
        return frozenset(name_map.values())
    return frozenset(_find_category(n, aliases, '--partly-labelled', source) for n in requested)


def suggest_singular_names(name_map: dict[str, str]) -> str | None:
    """Return a hint to rename the categories in `name_map` that kept a plural name, if any."""
    used_names, pairs = set(map(format_category_name, name_map.values())), []
    for name in sorted(n for old, n in name_map.items() if normalize_category_name(old) == n):
        text = format_category_name(name)
        if is_countable(text) or text.split()[-1] in _PLURAL_ONLY_NOUNS:
            continue
        singulars = find_singular_forms(text)
        if singulars and used_names.isdisjoint(singulars):
            singular = singulars[-1 if _ES_PLURAL.search(text) else 0]
            pairs.append(shlex.quote(f'{name}={singular}'))
    hint = f'some category names look plural; --names {" ".join(pairs)} gives better expressions'
    return hint if pairs else None


def _find_category(name: str, aliases: dict[str, str], flag: str, source: Path) -> str:
    """Return the value of the key `name` of `aliases`, or of the only similar key."""
    if (name := _normalize_label(name)) in aliases:
        return aliases[name]
    query = normalize_category_name(name)
    keys = {alias: normalize_category_name(alias) for alias in aliases}
    matches = {aliases[a] for a, key in keys.items() if query in (key, format_category_name(key))}
    if len(matches) == 1:
        return matches.pop()
    raise InputError(
        f'{flag}: {source} has no category {quote_value(name)}; '
        f'expected one of {quote_value(", ".join(sorted(matches or aliases)))}'
    )
