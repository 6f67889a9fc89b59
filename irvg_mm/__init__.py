"""Robust visual grounding: predict the box of an expression in an image, or that it is absent."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from irvg_mm.apis.inferencer import GroundingInferencer

__version__ = '0.3.0'
__all__ = ['GroundingInferencer', '__version__']


def __getattr__(name: str) -> 'type[GroundingInferencer]':
    # A lazy import, so that the data commands start without PyTorch.
    if name == 'GroundingInferencer':
        from irvg_mm.apis.inferencer import GroundingInferencer

        return GroundingInferencer
    raise AttributeError(f'module {__name__!r} has no attribute {name!r}')
