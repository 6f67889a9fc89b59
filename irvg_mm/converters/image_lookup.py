"""Find the image files that annotations refer to, and extract embedded images.

An image is at the path that the export names, or inside the export. Exports often come from
Windows or macOS, so a name without an exact match may differ in case (see `NameMap`).
"""

import hashlib
import io
import os
import re
import unicodedata
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, product
from pathlib import Path, PureWindowsPath
from typing import NamedTuple
from urllib.parse import unquote, unquote_plus

from PIL import Image

from irvg_mm.errors import InputError
from irvg_mm.records.photos import IMAGE_SUFFIXES
from irvg_mm.utils.fileio import atomic_write, is_regular_file
from irvg_mm.utils.text import quote_value

_IMAGE_DIRECTORY_NAMES = ('JPEGImages', 'images', 'image', 'imgs', 'img', 'photos')
_LABEL_SUFFIXES = ('.txt', '.xml', '.json')
_LABEL_STUDIO_UPLOAD_PREFIX = re.compile('^[0-9a-f]{8}-')
_SUFFIX_BY_IMAGE_FORMAT = {'JPEG': '.jpg', 'MPO': '.jpg', 'PNG': '.png', 'WEBP': '.webp'}


class ImageFile(NamedTuple):
    """An image file, as a search directory `root` and a `name` relative to it."""

    root: Path
    name: str

    @property
    def path(self) -> Path:
        """The path of the file."""
        return self.root / self.name


def _casefold_name(name: str) -> str:
    return unicodedata.normalize('NFC', name).casefold()


class NameMap[Value](dict[str, list[Value]]):
    """The values of (name, value) `pairs`, grouped by file name or stem."""

    def __init__(self, pairs: Iterable[tuple[str, Value]] = ()) -> None:
        self._spellings: dict[str, set[str]] = {}
        for name, value in pairs:
            self.setdefault(name, []).append(value)
            self._spellings.setdefault(_casefold_name(name), set()).add(name)

    def find_values(self, name: str) -> list[Value]:
        """Return the values of `name`, or of the only key that differs in case or normalization."""
        spellings = self._spellings.get(_casefold_name(name), ())
        return self[min(spellings)] if len(spellings) == 1 else self.get(name, [])


def _is_hidden(name: str) -> bool:
    return name.startswith('.') or name == '__MACOSX'


def walk_directory(root: Path) -> Iterator[tuple[Path, list[str]]]:
    """Yield each non-hidden directory under `root` with its file names, sorted. Follow symlinks."""
    visited = set()
    for parent, directory_names, file_names in os.walk(root, followlinks=True):
        if (real_path := os.path.realpath(parent)) in visited:
            directory_names.clear()
            continue
        visited.add(real_path)
        directory_names[:] = sorted(name for name in directory_names if not _is_hidden(name))
        yield Path(parent), sorted(name for name in file_names if not _is_hidden(name))


def list_files(roots: Iterable[Path], suffix: str | tuple[str, ...]) -> list[Path]:
    """Return the distinct files under `roots` whose lower-case names end with `suffix`."""
    paths = (d / name for root in roots for d, names in walk_directory(root) for name in names)
    return [path for path in dict.fromkeys(paths) if path.name.lower().endswith(suffix)]


def find_unique_file(
    directory: Path, suffixes: tuple[str, ...], preferred_stems: tuple[str, ...]
) -> Path | None:
    """Return the one file in `directory` with one of `suffixes`. `preferred_stems` break ties."""
    paths = DirectoryIndex().list_paths(directory, suffixes)
    paths = [path for path in paths if path.stem.lower() in preferred_stems] or paths
    if len(paths) > 1:
        raise InputError(
            f'{directory}: the directory contains {paths[0].name} and {paths[1].name}; '
            'pass one as the source'
        )
    return paths[0] if paths else None


class DirectoryIndex:
    """A cache of directory listings."""

    def __init__(self) -> None:
        self._entries: dict[Path, NameMap[Path]] = {}
        self._images: dict[Path, NameMap[Path]] = {}

    def get_entries(self, directory: Path) -> NameMap[Path]:
        """Return the non-hidden children of `directory` by name."""
        if directory not in self._entries:
            self._entries[directory] = NameMap()
            with suppress(OSError, ValueError):
                paths = (path for path in sorted(directory.iterdir()) if not _is_hidden(path.name))
                self._entries[directory] = NameMap((path.name, path) for path in paths)
        return self._entries[directory]

    def list_paths(self, directory: Path, suffix: str | tuple[str, ...]) -> list[Path]:
        """Return the direct children of `directory` whose lower-case names end with `suffix`."""
        entries = self.get_entries(directory)
        return [path for name, [path] in entries.items() if name.lower().endswith(suffix)]

    def find_path(self, directory: Path, *parts: str) -> Path | None:
        """Return the existing path that matches `directory.joinpath(*parts)`, if any."""
        for part in parts:
            if not (matches := self.get_entries(directory).find_values(part)):
                return None
            [directory] = matches
        return directory

    def get_images_by_stem(self, directory: Path) -> NameMap[Path]:
        """Return the images in `directory` by stem."""
        if directory not in self._images:
            paths = self.list_paths(directory, IMAGE_SUFFIXES)
            self._images[directory] = NameMap((path.stem, path) for path in paths)
        return self._images[directory]

    def find_image(self, path: Path) -> Path | None:
        """Return the file that matches `path`, whose last component may be an image's stem."""
        if matches := self.get_images_by_stem(path.parent).find_values(path.name):
            return matches[0]
        match = self.find_path(path.parent, path.name) or path
        return match if is_regular_file(match) else None


def get_image_roots(label_path: Path, image_root: Path | None) -> list[Path]:
    """Return the directories to search for the images that `label_path` lists."""
    return [image_root] if image_root else [label_path.parent, label_path.parent / 'images']


def find_listed_images(
    names: Iterable[str], label_path: Path, image_root: Path | None, notes: list[str]
) -> dict[str, ImageFile]:
    """Map the image `names` that `label_path` lists to files, omitting those that are not found.

    A name that does not exist as written is matched by its trailing path components, which is
    reported in `notes`.
    """
    names = list(dict.fromkeys(names))
    index, roots = DirectoryIndex(), get_image_roots(label_path, image_root)

    def find_file(candidates: Iterable[str]) -> ImageFile | None:
        for name, root in ((name, root) for name in candidates for root in roots):
            if path := index.find_image(root / name):
                return ImageFile(root, (Path(name).parent / path.name).as_posix())
        return None

    direct_matches = {name: file for name in names if (file := find_file([name]))}
    exact = {name: file for name, file in direct_matches.items() if Path(name) == Path(file.name)}
    files, exact_paths = dict(exact), {file.path for file in exact.values()}
    for name in (name for name in names if name not in exact):
        file = direct_matches.get(name) or find_file(_iter_path_tails(name))
        # A missing 'tuesday/a.jpg' or 'A.jpg' must not match the 'a.jpg' of another entry.
        if file and file.path not in exact_paths:
            files[name] = file
    if image_root and names and not files:
        raise InputError(f'--image-root: none of the images exists, like {image_root / names[0]}')
    if tail_names := [name for name in files if name not in direct_matches]:
        notes.append(
            f'{len(tail_names):,} images were matched by their trailing path components, '
            f'such as {quote_value(tail_names[0])} to {files[tail_names[0]].path}'
        )
    return files


def _iter_path_tails(name: str) -> Iterator[str]:
    """Yield the trailing components of a path or URL, longest first, raw and percent-decoded."""
    # Label Studio serves a local file as /data/local-files/?d=PATH. Other queries are signatures.
    path = name.partition('?d=')[2] or (name.partition('?')[0] if '://' in name else name)
    variants = [text.replace('\\', '/') for text in (path, unquote(path), unquote_plus(path))]
    variants += [unicodedata.normalize(form, text) for text in variants for form in ('NFC', 'NFD')]
    split_variants = [list(filter(None, text.split('/'))) for text in dict.fromkeys(variants)]
    tails = [
        '/'.join(parts[-length:])
        for length in range(max(map(len, split_variants)), 0, -1)
        for parts in split_variants
        if length <= len(parts) and '..' not in parts[-length:]
    ]
    yield from tails
    yield from (_LABEL_STUDIO_UPLOAD_PREFIX.sub('', tail) for tail in tails)


class ImageMatcher:
    """Match label files to images, for formats that have one label file per image.

    Args:
        root: The root directory of the export.
        image_root: The image directory, which may mirror the layout of `root`. The default is to
            search near each label file, inside `root`.

    Attributes:
        matches: The image of each label file that was passed to `match_image`.
        image_directories: The image directory of each label directory. The caller adds those that
            the export names.
    """

    def __init__(self, root: Path, image_root: Path | None) -> None:
        if image_root and not image_root.is_dir():
            raise InputError(f'--image-root: {image_root} is not a directory')
        self.root, self.image_root, self.index = root, image_root, DirectoryIndex()
        self.matches: dict[Path, Path | None] = {}
        self.image_directories: dict[Path, Path] = {}

    def match_image(
        self, label_path: Path, declared_path: str = '', *, prefer_declared: bool = False
    ) -> Path | None:
        """Return the image with the stem of `label_path`, or else the one at `declared_path`.

        `prefer_declared` reverses the order, for formats that identify an image by its path.
        """
        declared = PureWindowsPath(declared_path or label_path.stem)
        directory = self.get_image_directory(label_path.parent)
        paths = [directory / declared.name]
        if declared_path and not self.image_root:
            path = Path(os.path.normpath(label_path.parent / declared.as_posix()))
            paths.insert(bool(declared.root), path)  # An absolute path may predate a copy.
        is_declared_first = prefer_declared or declared.stem == label_path.stem
        paths.insert(len(paths) if is_declared_first else 0, directory / label_path.stem)
        siblings = self.index.get_entries(label_path.parent)
        images = (
            image
            for image in filter(None, map(self.index.find_image, paths))
            # A stale name, or one in another case, must not select another label file's image.
            if image.stem == label_path.stem
            or image.stem + label_path.suffix not in siblings
            or (prefer_declared and image.name == declared.name)
        )
        return self.matches.setdefault(label_path, next(images, None))

    def get_image_directory(self, label_directory: Path) -> Path:
        """Return the nearest directory with images of `label_directory`, or else with any."""
        if label_directory not in self.image_directories:
            get_images = self.index.get_images_by_stem
            entries = self.index.list_paths(label_directory, _LABEL_SUFFIXES)
            candidates = list(filter(None, self._iter_candidate_directories(label_directory)))
            matches = (d for d in candidates for p in entries if get_images(d).find_values(p.stem))
            ranked = chain(matches, filter(get_images, candidates), candidates)
            self.image_directories[label_directory] = next(ranked)
        return self.image_directories[label_directory]

    def _iter_candidate_directories(self, label_directory: Path) -> Iterator[Path | None]:
        find_path = self.index.find_path
        if self.image_root:
            parts = Path(os.path.relpath(label_directory, self.root)).parts
            yield from (find_path(self.image_root, *parts[i:]) for i in range(len(parts) + 1))
            return
        yield label_directory
        for ancestor in (label_directory, *label_directory.parents):
            if ancestor.is_relative_to(self.root):
                # The layout may be mirrored, as in labels/train and images/train.
                parts = label_directory.relative_to(ancestor).parts
                for subdirectories, name in product((parts[1:], ()), _IMAGE_DIRECTORY_NAMES):
                    yield find_path(ancestor, name, *subdirectories)
                yield ancestor if len(parts) == 1 else None
        if label_directory.name.lower() == 'annotations':  # The VOC devkit specifies this pair.
            yield find_path(label_directory.parent, 'JPEGImages')


class ImageExtractor:
    """Save embedded images, named by content hash, to a directory beside `output`."""

    def __init__(self, output: Path) -> None:
        self._directory = output.with_name(f'{output.stem}_photos')
        self._created_paths: list[Path] = []

    def compute_name(self, data: bytes) -> str | None:
        """Return the path of `data` from the output's directory, or None if it is no image."""
        try:
            with Image.open(io.BytesIO(data), formats=('JPEG', 'PNG', 'WEBP')) as image:
                suffix = _SUFFIX_BY_IMAGE_FORMAT[str(image.format)]
        except (OSError, ValueError, Image.DecompressionBombError):
            return None
        return f'{self._directory.name}/{hashlib.sha256(data).hexdigest()[:32]}{suffix}'

    def save_image(self, name: str, data: bytes) -> None:
        """Write `data` under a `name` from `compute_name`, unless that file exists."""
        path = self._directory.parent / name
        if not path.exists():
            self._created_paths.append(path)
            with atomic_write(path, 'wb') as stream:
                stream.write(data)

    def remove_saved_images(self) -> None:
        """Remove the files that `save_image` created, and their directory if it is then empty."""
        with suppress(OSError):
            for path in self._created_paths:
                path.unlink(missing_ok=True)
            if self._created_paths:
                self._directory.rmdir()
