"""A text tower on a transformers model such as BERT, CLIP or SigLIP."""

from collections.abc import Sequence
from typing import Any, override

import torch
from mmdet.registry import MODELS
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors
from torch import Tensor, nn
from torch.nn import functional as F

from irvg_mm.errors import InputError
from irvg_mm.models.utils.tower import TextTower
from irvg_mm.models.utils.transformers_models import (
    CONTRASTIVE_TEXT_MODELS,
    TransformersTower,
    build_config,
    build_model,
    filter_safe_settings,
    read_config,
)
from irvg_mm.models.utils.weights import translate_hub_errors
from irvg_mm.structures import TextFeatures

_SPECIAL_TOKENS = ('[PAD]', '[UNK]', '[CLS]', '[SEP]', '[MASK]')
# These accept a 4D attention mask. With a 2D one, transformers synchronizes the device.
_MODELS_WITH_4D_MASK = ('bert', 'distilbert', 'roberta', 'xlm-roberta')
# The fixed cost of a forward pass on a CPU, in tokens: reading the weights, plus a call overhead
# that is divided by text_dims ** 2.
_WEIGHT_READ_COST = 32
_CALL_OVERHEAD = 4_000_000


@MODELS.register_module(name=['TransformersTextEncoder', 'BertTextEncoder'])
class TransformersTextEncoder(TransformersTower, TextTower):
    """Returns the mean of BERT's last hidden states, or the final state of CLIP or SigLIP.

    Args:
        pretrained: A hub name or a directory. It is required, so that random initialization is
            always explicit: None, together with `architecture` and `tokenizer`.
        architecture: A transformers config with `model_type`; by default that of `pretrained`.
        tokenizer: A vocabulary or the text of a tokenizer.json; by default that of `pretrained`.
        max_tokens: The truncation length, including special tokens. The model's limit also applies.
        last_layers: The number of hidden states to average in a BERT-like model.
        revision: The hub commit of `pretrained`.
    """

    display_name = 'text tower'
    stored_options = ('architecture', 'tokenizer')

    def __init__(
        self,
        *,
        pretrained: str | None,
        architecture: dict[str, Any] | None = None,
        tokenizer: Sequence[str] | str | None = None,
        max_tokens: int = 40,
        last_layers: int = 4,
        revision: str | None = None,
    ) -> None:
        super().__init__()
        self.pretrained, self.revision = pretrained, revision
        self.last_layers = last_layers
        if architecture is not None and tokenizer is not None:
            self.tokenizer = _build_tokenizer(tokenizer)
            config = build_config({'vocab_size': self.tokenizer.get_vocab_size(), **architecture})
        elif pretrained is not None and architecture is None and tokenizer is None:
            config = read_config(pretrained, 'text', revision)
            self.tokenizer = _read_tokenizer(pretrained, revision, config.model_type)
        else:
            raise InputError(
                'the text tower needs either `pretrained`, or both `architecture` and `tokenizer`'
            )
        self.is_contrastive = config.model_type in CONTRASTIVE_TEXT_MODELS
        if self.is_contrastive:
            # Their configs often hold a default pad_token_id that differs from the tokenizer's.
            self.pad_id = (self.tokenizer.padding or {}).get('pad_id', 0)
            max_tokens = min(max_tokens, config.max_position_embeddings)
        else:
            self.pad_id = config.pad_token_id or 0
        self.tokenizer.enable_truncation(max_tokens)
        self.tokenizer.enable_padding(pad_id=self.pad_id)
        self.model = build_model(config)
        self.text_dims: int = config.hidden_size
        # Unused parameters would get no gradient, which DistributedDataParallel rejects.
        if hasattr(self.model, 'pooler'):
            self.model.pooler = None
        if config.model_type.startswith('siglip'):
            self.model.head = nn.Identity()
            self.fixed_length = config.max_position_embeddings

    @override
    def self_contained_options(self) -> dict[str, Any]:
        architecture = filter_safe_settings(self.model.config.to_dict())
        return {'architecture': architecture, 'tokenizer': self.tokenizer.to_str()}

    def forward(self, tokens: Tensor, padding: Tensor) -> TextFeatures:
        """Embed `tokens` (T, L). `padding` (T, L) is True after the end of a text."""
        if self.fixed_length:  # SigLIP was trained on fixed-length texts with no attention mask
            # Slicing instead of indexing would make the length of an exported graph static.
            positions = torch.arange(tokens.shape[1], device=tokens.device)
            padded = tokens.new_full((tokens.shape[0], self.fixed_length), self.pad_id)
            padded = padded.index_copy(1, positions, tokens.masked_fill(padding, self.pad_id))
            features = self.model(input_ids=padded).last_hidden_state
            return TextFeatures(features.index_select(1, positions), padding)
        if self.is_contrastive:  # CLIP's causal attention never reaches the padding
            return TextFeatures(self.model(input_ids=tokens).last_hidden_state, padding)
        mask = ~padding
        if self.model.config.model_type in _MODELS_WITH_4D_MASK:
            mask = mask[:, None, None]
        outputs = self.model(input_ids=tokens, attention_mask=mask, output_hidden_states=True)
        hidden_states = outputs.hidden_states[1:][-self.last_layers :]
        return TextFeatures(torch.stack(hidden_states).mean(0), padding)


BertTextEncoder = TransformersTextEncoder


def _read_tokenizer(source: str, revision: str | None, model_type: str) -> Tokenizer:
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    is_siglip = model_type.startswith('siglip')
    # SigLIP's own tokenizer class needs SentencePiece, and cannot be serialized as JSON.
    tokenizer_class = PreTrainedTokenizerFast if is_siglip else AutoTokenizer
    with translate_hub_errors(source):
        wrapper = tokenizer_class.from_pretrained(
            source, revision=revision, trust_remote_code=False
        )
    tokenizer = wrapper.backend_tokenizer
    if tokenizer.get_vocab_size() <= len(wrapper.all_special_tokens):
        raise InputError(f'{source}: the tokenizer files are missing')
    tokenizer.enable_padding(pad_id=wrapper.pad_token_id or 0)
    if is_siglip:  # it was trained on lowercase text, but its tokenizer does not lowercase
        steps = [normalizers.Lowercase(), tokenizer.normalizer]
        tokenizer.normalizer = normalizers.Sequence([step for step in steps if step is not None])
    return tokenizer


def _build_tokenizer(source: Sequence[str] | str) -> Tokenizer:
    if isinstance(source, str):
        return Tokenizer.from_str(source)
    ids = {word: index for index, word in enumerate(dict.fromkeys([*_SPECIAL_TOKENS, *source]))}
    tokenizer = Tokenizer(models.WordLevel(ids, unk_token='[UNK]'))
    tokenizer.normalizer = normalizers.BertNormalizer()
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.BertProcessing(
        ('[SEP]', ids['[SEP]']), ('[CLS]', ids['[CLS]'])
    )
    tokenizer.add_special_tokens(list(_SPECIAL_TOKENS))
    return tokenizer


def embed_by_length_group(tower: TextTower, tokens: Tensor, padding: Tensor) -> TextFeatures:
    """Run a text tower on `tokens` (T, L) with length bucketing, to skip `padding` on a CPU.

    The features of padding positions are undefined. A GPU runs one pass, since grouping would
    synchronize it.
    """
    if not tokens.is_cpu or torch.compiler.is_compiling() or tower.fixed_length:
        return tower(tokens, padding)
    lengths, order = (~padding).sum(1).sort(stable=True)
    pass_cost = _WEIGHT_READ_COST + _CALL_OVERHEAD // tower.text_dims**2
    group_sizes = _split_lengths(lengths.tolist(), pass_cost)
    if len(group_sizes) == 1:
        return tower(tokens, padding)
    outputs = []
    for rows in order.split(group_sizes):
        max_length = int((~padding[rows[-1]]).sum())
        features = tower(tokens[rows, :max_length], padding[rows, :max_length]).features
        outputs.append(F.pad(features, (0, 0, 0, tokens.shape[1] - max_length)))
    return TextFeatures(torch.cat(outputs).index_select(0, order.argsort()), padding)


def _split_lengths(lengths: list[int], pass_cost: int) -> list[int]:
    """Return group sizes, splitting sorted `lengths` while that saves over `pass_cost` tokens."""
    saved_tokens, split = max(
        (count * (lengths[-1] - length), count) for count, length in enumerate(lengths, 1)
    )
    if saved_tokens <= pass_cost:
        return [len(lengths)]
    return _split_lengths(lengths[:split], pass_cost) + _split_lengths(lengths[split:], pass_cost)
