"""Runs the slow imports and initialization once, in the fork server, instead of in every job."""

import irvg_mm.apis.train  # noqa: F401
from irvg_mm.language import tag_words

# isort: split
# These need the patches of irvg_mm.compat.
import mmdet.engine
import mmdet.visualization  # noqa: F401
import transformers.models.bert.modeling_bert  # noqa: F401
from mmengine.utils.dl_utils import collect_env

collect_env()
tag_words('the red circle')  # reads the lexicon
