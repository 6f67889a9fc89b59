"""Caches of frozen towers' outputs, so that a tower runs once per image or text."""

import hashlib
import os
import threading
from collections import OrderedDict
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from irvg_mm import __version__
from irvg_mm.models.detectors.network import encode_images
from irvg_mm.models.language_models.transformers_encoder import embed_by_length_group
from irvg_mm.models.utils.device import copy_to_device
from irvg_mm.models.utils.tower import TextTower
from irvg_mm.structures import Batch, ImageBuckets, PaddedImages, TextBatch, TextFeatures, VisualMap
from irvg_mm.utils.fileio import atomic_write

_MAX_FILES_PER_IMAGE = 2  # the original and the flipped image
_PATH_HASH_LENGTH, _CONTENT_HASH_LENGTH = 20, 32  # in hexadecimal digits
_MAX_TEXT_CACHE_BYTES = 4 << 30

_PadFunction = Callable[[Sequence[Tensor]], PaddedImages | ImageBuckets]


class LRUImageFeatureCache:
    """An in-memory cache of the feature maps of recent images, keyed by their pixels.

    Args:
        tower: Computes the maps. If it is a module, any change to its weights clears the cache.
        max_size: The number of images to keep.
    """

    def __init__(self, tower: Callable[..., VisualMap], max_size: int) -> None:
        self.tower = tower
        self.max_size = max_size
        self._fingerprint: Tensor | None = None
        self._entries: OrderedDict[str, VisualMap] = OrderedDict()
        self._lock = threading.Lock()

    def get_features(self, batch: Batch, pad_images: _PadFunction) -> VisualMap:
        """Return the maps of `batch.images`. Only cache misses are padded and encoded."""
        keys = [_hash_image(image, hashlib.sha256()) for image in batch.images]
        with self._lock:
            self._clear_if_weights_changed()
            entries = self._entries
            pairs = zip(keys, batch.images, strict=True)
            misses = {key: image for key, image in pairs if key not in entries}
            if misses:
                tensors = encode_images(self.tower, pad_images(list(misses.values()))).to_tensors()
                for row, key in enumerate(misses):
                    # A view would keep the storage of the whole batch alive.
                    row_tensors = [tensor[row, None].clone() for tensor in tensors]
                    entries[key] = VisualMap.from_tensors(row_tensors)
            for key in keys:
                entries.move_to_end(key)
            visual_map = VisualMap.concatenate([entries[key] for key in keys])
            while len(entries) > self.max_size:
                entries.popitem(last=False)
        return visual_map

    def _clear_if_weights_changed(self) -> None:
        if self.max_size and isinstance(self.tower, nn.Module):
            previous, self._fingerprint = self._fingerprint, _compute_fingerprint(self.tower).cpu()
            if previous is None or not previous.equal(self._fingerprint):
                self._entries.clear()


class DiskImageFeatureCache:
    """An on-disk cache of feature maps, with one subdirectory per image.

    A file's name is a hash of the pipeline's output pixels, the tower's weights and `settings`, so
    stale entries are never read. They are evicted as new ones are written.

    Args:
        tower: The frozen image tower.
        directory: The cache directory, which processes may share.
        settings: A description of everything else that the features depend on.
    """

    def __init__(self, tower: nn.Module, directory: Path, settings: str) -> None:
        self.tower = tower
        self.directory = directory
        self._tower_hash = hashlib.sha256(f'{__version__} {settings}'.encode())
        for tensor in (*tower.parameters(), *tower.buffers()):
            self._tower_hash.update(tensor.detach().cpu().contiguous().numpy().tobytes())

    def get_features(self, batch: Batch, pad_images: _PadFunction) -> VisualMap:
        """Return the maps of `batch.images`. Only cache misses are padded and encoded."""
        device, entries = next(self.tower.parameters()).device, []
        for image, image_path in zip(batch.images, batch.image_paths, strict=True):
            path = self._get_entry_path(image, image_path)
            try:
                stored = safetensors.torch.load(path.read_bytes())
                entries.append([stored[str(index)] for index in range(len(stored))])
            except (FileNotFoundError, SafetensorError):
                with torch.no_grad(), torch.autocast(device.type, enabled=False):
                    tensors = encode_images(self.tower, pad_images([image])).to_tensors()
                entries.append([tensor.cpu().contiguous() for tensor in tensors])
                self._write_entry(path, entries[-1])
        fields = map(torch.cat, zip(*entries, strict=True))
        return VisualMap.from_tensors([copy_to_device(field, device) for field in fields])

    def _get_entry_path(self, image: Tensor, image_path: str) -> Path:
        path_hash = hashlib.sha256(os.fsencode(image_path)).hexdigest()
        content_hash = _hash_image(image, self._tower_hash.copy())
        file_name = f'{content_hash[:_CONTENT_HASH_LENGTH]}.safetensors'
        return self.directory / path_hash[:_PATH_HASH_LENGTH] / file_name

    def _write_entry(self, path: Path, tensors: list[Tensor]) -> None:
        tensors_by_index = {str(index): tensor for index, tensor in enumerate(tensors)}
        with atomic_write(path, 'wb') as file:
            file.write(safetensors.torch.save(tensors_by_index))
        with suppress(FileNotFoundError):  # another rank evicted the file first
            paths = list(path.parent.glob('*.safetensors'))
            paths.sort(key=lambda entry_path: entry_path.stat().st_mtime_ns)
            for stale_path in paths[:-_MAX_FILES_PER_IMAGE]:
                stale_path.unlink()


class TextFeatureCache:
    """An in-memory cache of the outputs of the text `tower`, which stops growing at 4 GiB."""

    def __init__(self, tower: TextTower) -> None:
        self.tower = tower
        self._entries: dict[tuple[int, ...], Tensor] = {}
        self._byte_count = 0

    def embed_batch(self, batch: Batch) -> TextFeatures:
        """Embed all texts of `batch`. Only cache misses synchronize the device."""
        return self._get_features(batch.token_lists, batch.texts)

    def embed_texts(self, texts: TextBatch) -> TextFeatures:
        """Embed `texts`, which may be a subset of a batch. This always synchronizes the device."""
        rows = zip(texts.tokens.tolist(), (~texts.padding).sum(1).tolist(), strict=True)
        features, padding = self._get_features([tuple(row[:length]) for row, length in rows], texts)
        pad_length = padding.shape[1] - features.shape[1]
        return TextFeatures(F.pad(features, (0, 0, 0, pad_length)), padding)

    def _get_features(self, keys: Sequence[tuple[int, ...]], texts: TextBatch) -> TextFeatures:
        device, new_entries = texts.tokens.device, {}
        if misses := {key: row for row, key in enumerate(keys) if key not in self._entries}:
            index = copy_to_device(torch.tensor(list(misses.values())), device)
            tokens, padding = texts.tokens[index], texts.padding[index]
            with torch.no_grad():
                output = embed_by_length_group(self.tower, tokens, padding)
            for key, features in zip(misses, output.features.float().cpu(), strict=True):
                new_entries[key] = features[: len(key)].clone()
        rows = [new_entries[key] if key in new_entries else self._entries[key] for key in keys]
        if self._byte_count < _MAX_TEXT_CACHE_BYTES:
            self._entries |= new_entries
            self._byte_count += sum(features.nbytes for features in new_entries.values())
        features = copy_to_device(pad_sequence(rows, batch_first=True), device)
        return TextFeatures(features, texts.padding)


def _hash_image(image: Tensor, digest: 'hashlib._Hash') -> str:
    pixels = image.permute(1, 2, 0).contiguous()  # no copy, since pipelines produce HWC memory
    digest.update(repr(pixels.shape).encode())
    digest.update(pixels.numpy().data)
    return digest.hexdigest()


@torch.no_grad()
def _compute_fingerprint(module: nn.Module) -> Tensor:
    """Return a random projection of the weights of `module`, which changes when they do.

    Version counters would miss writes through `.data` and by fused optimizers.
    """
    projections = []
    for tensor in (*module.parameters(), *module.buffers()):
        if tensor.dim() < 2 or not tensor.numel():
            projections.append(tensor.flatten().float())
            continue
        rows = tensor.flatten(1).float()
        with torch.autocast(rows.device.type, enabled=False):
            projections.append(rows @ _get_projection_vector(rows.shape[1], rows.device))
    return torch.cat(projections) if projections else torch.empty(0)


@cache
def _get_projection_vector(length: int, device: torch.device) -> Tensor:
    """Return values in [1, 2): no weight is masked, and a permutation changes the projection."""
    return (1 + torch.rand(length, generator=torch.Generator().manual_seed(0))).to(device)
