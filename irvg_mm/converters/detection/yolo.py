"""YOLO, in the Ultralytics or Darknet layout: one text file of normalized boxes per image."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import islice
from pathlib import Path, PureWindowsPath
from typing import Unpack

import yaml

from irvg_mm.converters.base import Conversion
from irvg_mm.converters.detection.annotations import Export, Shape
from irvg_mm.converters.detection.expressions import DetectionOptions, describe
from irvg_mm.converters.detection.orientation import read_upright_size
from irvg_mm.converters.image_lookup import (
    ImageMatcher,
    NameMap,
    find_unique_file,
    list_files,
    walk_directory,
)
from irvg_mm.converters.readers import (
    Entry,
    parse_number,
    read_bytes,
    read_lines,
    wrap_schema_errors,
)
from irvg_mm.converters.splits import infer_directory_split, parse_split_name
from irvg_mm.errors import InputError
from irvg_mm.records.coco import AnnotatedImage
from irvg_mm.utils.boxes import Box
from irvg_mm.utils.fileio import is_regular_file

# A normalized coordinate may exceed 1 at the image edge. From this limit on, it is in pixels.
_MAX_NORMALIZED_VALUE = 2
_TOLERANCE, _MAX_SAMPLE_SIZE = 0.02, 1000
_MIN_POSE_FRACTION = 0.75  # Some keypoints lie outside their boxes.
_NAMES_FILE_SUFFIXES = ('.names', '.labels', 'classes.txt')
_CONFIG_STEMS = ('data', 'dataset', 'obj')
_SPLIT_KEYS = ('train', 'val', 'valid', 'validation', 'test')
_CONFIG_SCHEMA = 'names as a list or by index, and train, val and test as paths'


def convert(source: Path, output: Path, **options: Unpack[DetectionOptions]) -> Conversion:
    """Convert `source`: a directory, a data.yaml, an obj.data or a names file."""
    dataset = _Dataset(source, options.get('image_root'))
    if not dataset.class_names:  # Use --names 0=NAME 1=NAME.
        keys = (pair.partition('=')[0] for pair in options.get('names', ()))
        dataset.class_names[dataset.root] = {int(key): key for key in keys if key.isdecimal()}
    warnings = list(dataset.export.summary.notes)
    try:
        return describe(dataset.read_export(options.get('split')), output, **options)
    except InputError as error:  # A missing directory often explains the error.
        raise InputError('; '.join([str(error), *warnings])) from None


class _Dataset:
    """The config, splits and class names of the dataset at `source`.

    Attributes:
        class_names: The class names by index, for each directory that has its own.
        directory_splits: Each label directory, with the splits that include all of it.
        file_splits: The splits that list an image, by label directory and stem.
    """

    def __init__(self, source: Path, image_root: Path | None) -> None:
        resolved = source.resolve()
        self.root = resolved if resolved.is_dir() else resolved.parent
        self.export, self.matcher = Export(source, self.root), ImageMatcher(self.root, image_root)
        self.class_names: dict[Path, dict[int, str]] = {}
        self.directory_splits = defaultdict[Path, set[str]](set)
        self.file_splits = defaultdict[Path, NameMap[str]](NameMap)
        names_path = resolved if resolved.name.lower().endswith(_NAMES_FILE_SUFFIXES) else None
        config_path = _find_config(self.root) if resolved.is_dir() or names_path else resolved
        self.config = _read_config(config_path) if config_path else {}
        self.export.inputs += filter(None, [config_path])
        with wrap_schema_errors(config_path or source, _CONFIG_SCHEMA):
            # Ultralytics resolves a missing `path` against its datasets directory.
            location = self.config.get('path') or ''
            bases = [_join_path(base, location) for base in (self.root, self.root / 'datasets')]
            self._base = next(filter(os.path.isdir, bases), bases[0])
            self._read_splits()
            self._read_class_names(names_path)

    def read_export(self, split: str | None) -> Export:
        export, matcher, metadata_paths = self.export, self.matcher, set(self.export.inputs)
        for directory in self.directory_splits:
            for path in matcher.index.list_paths(directory, '.txt'):
                is_matched = path not in metadata_paths and matcher.match_image(path)
                if not (is_matched or _is_label_file(path.name)):
                    matcher.matches.pop(path, None)
        if not any(matcher.matches.values()):
            missing = 'images; pass --image-root' if matcher.matches else 'YOLO label files'
            raise InputError(f'{export.source}: the source contains no {missing}')
        paths = export.select_label_files(matcher, self._get_splits, split, self.directory_splits)
        export.inputs += paths
        has_polygons = self.config.get('task') in ('segment', 'obb')
        if not (has_polygons or self.config.get('kpt_shape')):
            has_polygons = _has_polygons(filter(matcher.matches.get, paths))
        get_class_names = cache(self._get_class_names)
        for path in paths:
            if not (image_path := matcher.matches[path]):
                export.summary.add_skipped('label file without an image', path.name)
                continue
            size = read_upright_size(image_path)
            shapes = list(_read_shapes(path, get_class_names(path.parent), size, has_polygons))
            export.add_image(AnnotatedImage('', *size, id=str(path)), shapes, image_path)
        return export

    def _get_splits(self, directory: Path, stem: str) -> set[str]:
        return self.directory_splits[directory].union(self.file_splits[directory].find_values(stem))

    def _get_class_names(self, directory: Path) -> dict[int, str]:
        nearest = next((d for d in (directory, *directory.parents) if d in self.class_names), None)
        names, *others = [self.class_names[nearest]] if nearest else self.class_names.values()
        if any(other != names for other in others):
            raise InputError(
                f'{directory}: the directory has no classes.txt, and those of other directories '
                'differ; copy the correct one into it'
            )
        return {index: self.export.add_category(name) for index, name in names.items()}

    def _read_splits(self) -> None:
        locations = [
            (split, location)
            for split, value in self.config.items()
            if split in _SPLIT_KEYS
            for location in ([value] if isinstance(value, str) else value)
            if location.strip() not in ('', 'null', '~')
        ]
        paths = self._resolve_paths([location for _, location in locations], self._base, self.root)
        listed_stems = defaultdict[Path, list[tuple[str, str]]](list)
        for split, location in locations:
            if not (path := paths.get(location)):
                self.export.summary.notes.append(f'the split {split} was not found: {location}')
            elif path.is_file():
                for directory, stem in self._read_image_list(path):
                    listed_stems[directory].append((stem, split))
            else:
                roots = self._find_label_directory(path), path
                for part in (d.relative_to(r) for r in roots for d, _ in walk_directory(r)):
                    self.directory_splits[self._add_directory(path / part)].add(split)
        self.file_splits |= {directory: NameMap(pairs) for directory, pairs in listed_stems.items()}
        for directory, file_names in () if self.directory_splits else walk_directory(self.root):
            if any(map(_is_label_file, file_names)):
                self.directory_splits[directory].add(infer_directory_split(directory, self.root))

    def _read_image_list(self, path: Path) -> Iterator[tuple[Path, str]]:
        """Yield the directory and stem of each image that the file `path` lists."""
        self.export.inputs.append(path)
        images = [PureWindowsPath(line) for line in read_lines(path) if line]
        root = next(filter(path.is_relative_to, (self.root, self._base, path.parent)))
        paths = self._resolve_paths((str(image.parent) for image in images), path.parent, root)
        directories = {location: self._add_directory(paths[location]) for location in paths}
        for image in images:
            if directory := directories.get(str(image.parent)):
                yield directory, image.stem
            else:
                self.export.summary.add_skipped('image not found', image.as_posix())

    def _add_directory(self, image_directory: Path) -> Path:
        """Register `image_directory`, which the config names, and return its label directory."""
        directory = self._find_label_directory(image_directory)
        self.directory_splits.setdefault(directory, set())
        if not self.matcher.image_root and self.matcher.index.get_images_by_stem(image_directory):
            self.matcher.image_directories[directory] = image_directory
        return directory

    def _find_label_directory(self, path: Path) -> Path:
        """Return `path` with its last 'images' replaced by 'labels', if that exists."""
        for ancestor in (path, *path.parents):
            if ancestor.name.lower() == 'images':
                parts = path.relative_to(ancestor).parts
                return self.matcher.index.find_path(ancestor.parent, 'labels', *parts) or path
        return path

    def _resolve_paths(self, locations: Iterable[str], base: Path, root: Path) -> dict[str, Path]:
        """Map `locations`, which are relative to `base`, to existing paths.

        The dataset may have been copied to `root` from the directory that they refer to, which may
        still exist. That origin is the prefix below which most of them have labels in `root`.
        """
        index, has_labels = self.matcher.index, cache(self._has_labels)
        paths = {location: _join_path(base, location) for location in dict.fromkeys(locations)}
        moves = {path: dict[Path, Path]() for path in paths.values()}  # the new path by prefix
        for path in moves:
            may_be_root = path == base or bool(index.get_images_by_stem(root))
            for prefix in (*reversed(path.parents), *[path] * may_be_root):
                parts = path.relative_to(prefix).parts
                moves[path][prefix] = index.find_path(root, *parts) or root.joinpath(*parts)
        votes = Counter(p for new in moves.values() for p in new if has_labels(new[p]))
        origin = root if root in votes else max(votes, key=votes.__getitem__, default=root)
        resolved = {}
        for location, path in paths.items():
            # A missing path has an origin of its own, but test/images must not become images.
            others = (new for p, new in moves[path].items() if not parse_split_name(p.name))
            moved = moves[path].get(origin, path)
            exists = os.access(self._find_label_directory(moved), os.F_OK)
            if match := moved if exists else next(filter(has_labels, others), None):
                resolved[location] = match
        return resolved

    def _has_labels(self, path: Path) -> bool:
        walk = walk_directory(self._find_label_directory(path))
        return is_regular_file(path) or any(any(map(_is_label_file, names)) for _, names in walk)

    def _read_class_names(self, names_path: Path | None) -> None:
        """Use the configured names (a path, list or dict) everywhere, or else each names file's."""
        configured = None if names_path else self.config.get('names')
        if configured and isinstance(configured, str):
            if path := self._resolve_paths([configured], self._base, self.root).get(configured):
                self.class_names[self.root] = self._read_names_file(path)
        elif configured:
            items = configured.items() if isinstance(configured, dict) else enumerate(configured)
            self.class_names[self.root] = self._validate_names({int(i): name for i, name in items})
        names = self.class_names.get(self.root)
        paths = [path for end in _NAMES_FILE_SUFFIXES for path in list_files([self.root], end)]
        self.export.inputs += paths
        for path in filter(None, (names_path, *paths)):
            lines = {index: line for index, line in enumerate(read_lines(path)) if line}
            if lines and not names and path.parent not in self.class_names:
                self.class_names[path.parent] = self._read_names_file(path)
            elif names and path.parent in self.directory_splits and lines.items() - names.items():
                self.export.summary.notes.append(f'{path}: not used; it differs from the config')

    def _read_names_file(self, path: Path) -> dict[int, str]:
        self.export.inputs.append(path)
        lines = '\n'.join(read_lines(path)).rstrip().splitlines()
        with wrap_schema_errors(path, 'one class name per line'):
            return self._validate_names(dict(enumerate(lines)))

    def _validate_names(self, names: dict[int, str]) -> dict[int, str]:
        for index, name in names.items():
            if name.strip() in ('', '~'):
                raise InputError(f'the name of class {index} is empty; fill it in or remove it')
        for key in ('nc', 'classes'):  # Ultralytics and Darknet
            if str(count := self.config.get(key)).isdecimal() and int(str(count)) != len(names):
                raise InputError(f'{key} is {count}, but there are {len(names)} class names')
        return names


def _join_path(base: Path, location: str) -> Path:
    return Path(os.path.normpath(base / location.replace('\\', '/')))


def _is_label_file(name: str) -> bool:
    stem, _, suffix = name.lower().rpartition('.')
    is_metadata = (
        stem == 'classes' or stem.startswith(('readme', 'license')) or parse_split_name(stem)
    )
    return suffix == 'txt' and (not is_metadata or stem[-1].isdigit())  # train_1.txt is a label.


def _find_config(root: Path) -> Path | None:
    yaml_path = find_unique_file(root, ('.yaml', '.yml'), _CONFIG_STEMS)
    return yaml_path or find_unique_file(root, ('.data',), _CONFIG_STEMS)


def _read_config(path: Path) -> Entry:
    if path.suffix.lower() == '.data':
        pairs = (line.partition('=') for line in read_lines(path))
        return {key.strip(): value.strip() for key, _, value in pairs}
    try:
        # BaseLoader builds only strings, lists and dicts, so a class named "no" stays a string.
        config = yaml.load(read_bytes(path), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f'{path}: not YAML: {" ".join(str(error).split())}') from None
    keys = ('names', 'task', 'kpt_shape', *_SPLIT_KEYS)
    if not isinstance(config, dict) or config.keys().isdisjoint(keys):
        raise InputError(f'{path}: expected {_CONFIG_SCHEMA}; or pass the directory or obj.data')
    return config


def _iter_lines(path: Path) -> Iterator[tuple[str, list[float]]]:
    """Yield the location and the numbers of each object in the label file `path`."""
    for line_number, line in enumerate(read_lines(path), 1):
        if line and not line.startswith('#'):
            with wrap_schema_errors(location := f'{path}:{line_number}', 'numbers'):
                numbers = [parse_number(token) for token in line.split()]
            yield location, numbers


def _has_polygons(paths: Iterable[Path]) -> bool:
    """Return whether the lines of over six numbers in `paths` are polygons, or else tracked boxes.

    One tool wrote them all, so this is decided once. An ambiguity raises an `InputError`.
    """
    lines = ((where, numbers[1:]) for path in paths for where, numbers in _iter_lines(path))
    sample = dict(islice((line for line in lines if len(line[1]) > 5), _MAX_SAMPLE_SIZE))
    rows, lengths = sample.values(), set(map(len, sample.values()))
    # A track ID follows or precedes the confidence. IDs of 0 and 1 could also be coordinates.
    columns = ([row[index] for row in rows] for index in (-1, -2))
    ids = next((column for column in columns if all(map(float.is_integer, column))), [])
    if ids and lengths == {6} and (max(ids) > 1 or any(map(_is_inside_image, rows))):
        return False
    is_pose = len(lengths) == 1 and sum(map(_may_be_pose, rows)) > _MIN_POSE_FRACTION * len(rows)
    if is_pose or (ids and (lengths == {6} or (any(ids) and min(lengths) > 8))):
        raise InputError(
            f'{next(iter(sample))}: the line may be a polygon (add "task: segment" to data.yaml), '
            'a pose (poses need kpt_shape), or a shape with a confidence and a track ID to remove'
        )
    return True


def _is_inside_image(values: list[float]) -> bool:
    return all(0 < values[i + 2] / 2 <= min(values[i], 1 - values[i]) + _TOLERANCE for i in (0, 1))


def _may_be_pose(values: list[float]) -> bool:
    """Return whether `values` fit a cxcywh box with (x, y) or (x, y, visibility) keypoints."""
    (x, y, width, height), rest = values[:4], values[4:]
    skew = (values[i] - values[i + 2] + rest[i] - rest[i + 2] for i in (0, 1))
    if len(rest) == 4 and max(map(abs, skew)) < _TOLERANCE / 10:
        return False  # The corners of an oriented box form a parallelogram.

    def fits_box(px: float, py: float) -> bool:
        return px == py == 0 or max(abs(px - x) - width / 2, abs(py - y) - height / 2) < _TOLERANCE

    strides = [n for n in (2, 3) if len(rest) % n == 0 or len(rest) > 2 * n]
    fits = any(all(map(fits_box, rest[::n], rest[1::n])) for n in strides)
    has_flags = len(rest) % 3 == 0 and set(rest[2::3]) <= {0, 1, 2}
    return _is_inside_image(values) and (fits or has_flags)


def _read_shapes(
    path: Path, class_names: dict[int, str], size: tuple[int, int], has_polygons: bool
) -> Iterator[Shape]:
    for location, (class_index, *values) in _iter_lines(path):
        with wrap_schema_errors(location, 'an object'):
            if class_index not in class_names:
                raise InputError(
                    f'class {class_index:g} has no name; list it in data.yaml or classes.txt'
                    + ('' if class_names else ', or pass --names 0=NAME 1=NAME')
                )
            box = _parse_box(values, has_polygons and len(values) > 5)
        x1, y1, x2, y2 = (round(v * length, 2) for v, length in zip(box, size * 2, strict=True))
        yield Shape(class_names[int(class_index)], (x1, y1, x2, y2))


def _parse_box(values: list[float], is_polygon: bool) -> Box:
    """Return the normalized xyxy box of a polygon, or of a cxcywh box with trailing values."""
    if len(values) < 4 or (is_polygon and len(values) % 2):
        raise InputError(
            'expected a class and then a box (x, y, width, height) or a polygon (x, y, x, y ...), '
            f'got {len(values) + 1} numbers; poses need kpt_shape in data.yaml'
        )
    if max(map(abs, values if is_polygon else values[:4])) >= _MAX_NORMALIZED_VALUE:
        raise InputError('expected normalized coordinates from 0 to 1; are these pixels?')
    if is_polygon:
        return min(values[::2]), min(values[1::2]), max(values[::2]), max(values[1::2])
    x, y, width, height, *rest = values
    if len(rest) == 1 and (rest[0] < 0 or (rest[0] > 1 and not rest[0].is_integer())):
        raise InputError('the sixth number is no confidence or track ID; is it an angle?')
    return x - width / 2, y - height / 2, x + width / 2, y + height / 2
