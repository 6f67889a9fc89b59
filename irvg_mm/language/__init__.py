"""Rule-based analysis and augmentation of referring expressions."""

from irvg_mm.language.flipping import flip_expression, mentions_position
from irvg_mm.language.masking import mask_references
from irvg_mm.language.tagging import TaggedWord, tag_words

__all__ = ['TaggedWord', 'flip_expression', 'mask_references', 'mentions_position', 'tag_words']
