"""The open-vocabulary text tower: per-word embeddings in the spaces of OWL-ViT and SigLIP."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, override

import torch
from mmdet.registry import MODELS
from mmengine.device import get_device
from torch import Tensor, nn
from torch.nn import functional as F
from tqdm import tqdm

from irvg_mm.errors import InputError
from irvg_mm.models.language_models.transformers_encoder import TransformersTextEncoder
from irvg_mm.models.utils.weights import StateDict, locate_weights, read_state_dict
from irvg_mm.records import read_records
from irvg_mm.structures import OpenWordFeatures, TextFeatures

_MAX_WORD_TOKENS = 3  # of a word in the table
_RIDGE_ALPHA = 0.3
_END_OF_WORD = '</w>'
_MASKED_LOGIT = -1e4
_OWLVIT_BATCH_SIZE = 256
_SIGLIP_BATCH_SIZE = 16


class WordEmbeddingTable(nn.Module):
    """Precomputed SigLIP word embeddings, since SigLIP's text model is too slow for inference.

    Out-of-vocabulary words are mapped from their OWL-ViT embedding by ridge regression.

    Attributes:
        token_keys: The key of each word (num_words, 3): its token ids plus 1, padded with zeros.
            Unused rows are -1.
        embeddings: The embedding of each word (num_words, output_dims).
        regression_weight: The regression weights, with the bias in the last row.
    """

    token_keys: Tensor
    embeddings: Tensor
    regression_weight: Tensor

    def __init__(self, num_words: int, input_dims: int, output_dims: int) -> None:
        super().__init__()
        keys = torch.full((num_words, _MAX_WORD_TOKENS), -1, dtype=torch.int32)
        self.register_buffer('token_keys', keys)
        self.register_buffer('embeddings', torch.zeros(num_words, output_dims))
        weight = torch.randn(input_dims + 1, output_dims) / output_dims**0.5
        self.register_buffer('regression_weight', weight)

    def fit(self, keys: Tensor, inputs: Tensor, targets: Tensor) -> None:
        """Store `targets` (M, output_dims) by `keys` (M, 3), and fit them to `inputs` (M, C)."""
        self.token_keys[: len(keys)], self.embeddings[: len(keys)] = keys, targets
        inputs = F.pad(inputs, (0, 1), value=1.0).cpu()
        gram_matrix = inputs.T @ inputs + _RIDGE_ALPHA * torch.eye(inputs.shape[1])
        self.regression_weight.copy_(torch.linalg.solve(gram_matrix, inputs.T @ targets))

    def forward(self, keys: Tensor, inputs: Tensor) -> Tensor:
        """Look up `keys` (..., 3), falling back to the regression on `inputs` (..., input_dims)."""
        in_table, row = (keys[..., None, :] == self.token_keys).all(-1).float().max(-1)
        regressed = F.pad(inputs, (0, 1), value=1.0) @ self.regression_weight
        return torch.where(in_table[..., None] > 0, self.embeddings[row], regressed)


@MODELS.register_module()
class OpenWordEncoder(TransformersTextEncoder):
    """The frozen text tower that matches `OpenRegionEncoder`.

    A token's features concatenate the OWL-ViT embedding of its word (the unigram), that of the
    previous word and its word (the bigram), the SigLIP embedding of its word, and a flag that is 1
    on the last token of a word. Embedding words separately avoids OWL-ViT's limit of 16 tokens.

    Args:
        describer: SigLIP's `pretrained` and `revision`. It only runs in `init_weights`.
        lexicon: Records files, whose most frequent words get exact SigLIP embeddings.
        num_words: The number of those words.
        describer_dims: The size of SigLIP's embeddings.
        max_tokens: The truncation length of a text.
        **options: The `TransformersTextEncoder` arguments of an OWL-ViT model.

    Attributes:
        ends_word: Whether each token id ends a word, (vocab_size,).
        is_alphanumeric: Whether each token id contains a letter or a digit, (vocab_size,).
    """

    loads_heads = True
    separate_modules = ('word_table',)
    ends_word: Tensor
    is_alphanumeric: Tensor

    def __init__(
        self,
        *,
        describer: dict[str, Any],
        lexicon: str | Sequence[str] = (),
        num_words: int = 4096,
        describer_dims: int = 768,
        max_tokens: int = 64,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        config = self.model.config
        if config.model_type != 'owlvit_text_model':
            raise InputError(f'OpenWordEncoder needs an OWL-ViT, not {config.model_type}')
        self.tokenizer.enable_truncation(max_tokens)
        self.siglip_options = dict(describer)
        self.lexicon = [lexicon] if isinstance(lexicon, str) else list(lexicon)
        self.text_projection = nn.Linear(config.hidden_size, config.hidden_size, bias=False)
        self.word_table = WordEmbeddingTable(num_words, config.hidden_size, describer_dims)
        self.text_dims = 2 * config.hidden_size + describer_dims + 1

        self.bos_id, self.eos_id = self.tokenizer.encode('').ids
        vocabulary = self.tokenizer.get_vocab()
        is_word_level = not any(token.endswith(_END_OF_WORD) for token in vocabulary)
        ends_word, is_alphanumeric = [False] * config.vocab_size, [False] * config.vocab_size
        for token, token_id in vocabulary.items():
            is_special = token_id in (self.bos_id, self.eos_id, self.pad_id)
            ends_word[token_id] = is_word_level or token.endswith(_END_OF_WORD) or is_special
            # Only ASCII counts: byte-level BPE spells curly quotes and emoji with accented letters.
            match = re.search('[a-z0-9]', token.removesuffix(_END_OF_WORD))
            is_alphanumeric[token_id] = bool(match) and not is_special
        self.register_buffer('ends_word', torch.tensor(ends_word), persistent=False)
        self.register_buffer('is_alphanumeric', torch.tensor(is_alphanumeric), persistent=False)
        self.requires_grad_(False)

    @override
    def init_weights(self) -> None:
        super().init_weights()
        words = self._find_frequent_words()
        keys = torch.tensor(
            [[token + 1 for token in word] + [0] * (_MAX_WORD_TOKENS - len(word)) for word in words]
        )
        inputs = self._embed_table_keys(keys)[:, : self.text_projection.out_features]
        if source := self.siglip_options.get('pretrained'):
            texts = [self.tokenizer.decode(list(word)).strip() for word in words]
            targets = _embed_with_siglip(texts, source, self.siglip_options.get('revision'))
        else:
            siglip_dims = self.word_table.embeddings.shape[1]
            targets = F.normalize(torch.randn(len(words), siglip_dims), dim=1)
        self.word_table.fit(keys, inputs, targets)

    @override
    def read_pretrained(self, path: Path) -> StateDict:
        name, hub_state = 'text_projection.weight', read_state_dict(path)
        projection = [(name, tensor) for key, tensor in hub_state.items() if key.endswith(name)]
        return super().read_pretrained(path) | dict(projection)

    def embed_common_words(self, count: int) -> Tensor:
        """Return features (count, text_dims) of the table's words, repeating them if necessary."""
        keys = self.word_table.token_keys[self.word_table.token_keys[:, 0] > 0]
        return self._embed_table_keys(keys[torch.arange(count) % len(keys)])

    @torch.no_grad()
    def embed_phrases(self, phrases: Sequence[str]) -> Tensor:
        """Return OWL-ViT's unit embeddings (len(phrases), C). Long `phrases` are truncated."""
        max_length, embeddings = self.model.config.max_position_embeddings, []
        for phrase in phrases:
            ids = [*self.tokenizer.encode(phrase).ids[:-1][: max_length - 1], self.eos_id]
            outputs = self.model(input_ids=torch.tensor([ids], device=self.ends_word.device))
            embeddings.append(self.text_projection(outputs.last_hidden_state[0, -1]))
        return F.normalize(torch.stack(embeddings), dim=1)

    @override
    @torch.no_grad()
    def forward(self, tokens: Tensor, padding: Tensor) -> TextFeatures:
        ends_word = self.ends_word[tokens].long()
        word_index = ends_word.cumsum(1) - ends_word
        positions = torch.arange(tokens.shape[1], device=tokens.device)
        # These masks are (T, L, L). Element [t, i, j] tells where token j lies relative to token i.
        same_word = word_index[:, :, None] == word_index[:, None]
        previous_word = (word_index[:, :, None] - 1 == word_index[:, None]) & (positions > 0)
        word_prefix = same_word & (positions <= positions[:, None])
        unigrams, bigrams = self._embed_ngrams(tokens, same_word, previous_word, word_prefix)

        # Each token gets the table key of its word.
        slots = torch.arange(1, _MAX_WORD_TOKENS + 1, device=tokens.device)
        slot_values = (word_prefix.sum(2)[..., None] == slots) * (tokens[..., None] + 1)
        keys = (same_word[..., None] * slot_values[:, None]).sum(2)
        is_word = (same_word & self.is_alphanumeric[tokens][:, None]).any(2)
        word_end_flag = (is_word & (ends_word > 0) & ~padding)[..., None].float()
        with torch.autocast(tokens.device.type, enabled=False):
            siglip_embeddings = self.word_table(keys, unigrams)
            features = OpenWordFeatures(unigrams, bigrams, siglip_embeddings, word_end_flag).pack()
        return TextFeatures(features, padding)

    def _embed_ngrams(
        self, tokens: Tensor, same_word: Tensor, previous_word: Tensor, word_prefix: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Embed all unigrams and bigrams in one pass, by sequence packing with an attention mask.

        The packed sequence has four segments of length L: each word as the first of an n-gram, the
        EOS token of the unigram, each word as the second of a bigram, and the bigram's EOS token.
        """
        positions = torch.arange(tokens.shape[1], device=tokens.device)
        bos, diagonal = positions == 0, (positions == positions[:, None]).expand_as(same_word)
        zeros = torch.zeros_like(same_word)
        mask_blocks = [
            [bos | word_prefix, zeros, zeros, zeros],
            [bos | same_word, diagonal, zeros, zeros],
            [bos | previous_word, zeros, word_prefix, zeros],
            [bos | previous_word, zeros, same_word, diagonal],
        ]
        mask = torch.cat([torch.cat(row, 2) for row in mask_blocks], 1)
        # A token's position in its n-gram is the number of other tokens that it attends to.
        position_ids = (mask.sum(2) - 1).clamp(max=self.model.config.max_position_embeddings - 1)
        eos = torch.full_like(tokens, self.eos_id)
        input_ids = torch.cat([tokens, eos, tokens, eos], 1)
        states = self.model.encoder(
            inputs_embeds=self.model.embeddings(input_ids=input_ids, position_ids=position_ids),
            attention_mask=torch.where(mask, 0.0, _MASKED_LOGIT)[:, None],
        ).last_hidden_state
        eos_states = self.model.final_layer_norm(states.unflatten(1, (2, 2, -1))[:, :, 1])
        unigrams, bigrams = F.normalize(self.text_projection(eos_states).float(), dim=3).unbind(1)
        return unigrams, bigrams

    def _embed_table_keys(self, keys: Tensor) -> Tensor:
        keys = keys.to(self.ends_word.device).long()
        tokens = F.pad(torch.where(keys > 0, keys - 1, self.eos_id), (1, 0), value=self.bos_id)
        batches = tokens.split(_OWLVIT_BATCH_SIZE)
        return torch.cat([self(batch, batch == self.eos_id).features[:, 1] for batch in batches])

    def _find_frequent_words(self) -> list[tuple[int, ...]]:
        """Return the token ids of the most frequent words in `lexicon` that fit the table."""
        texts = {record.text for path in self.lexicon for record in read_records(path)}
        ends_word, counts = self.ends_word.tolist(), Counter[tuple[int, ...]]()
        for encoding in self.tokenizer.encode_batch_fast(sorted(texts)):
            word: tuple[int, ...] = ()
            for token in encoding.ids[1 : sum(encoding.attention_mask) - 1]:
                word += (token,)
                if ends_word[token]:
                    counts[word] += 1
                    word = ()
        words = [word for word, _ in counts.most_common() if len(word) <= _MAX_WORD_TOKENS]
        if not words:
            raise InputError(
                'model.text_encoder.lexicon must name records files, such as the training set'
            )
        return words[: len(self.word_table.token_keys)]


@torch.no_grad()
def _embed_with_siglip(words: Sequence[str], source: str, revision: str | None) -> Tensor:
    """Return normalized embeddings on the CPU. Each word is padded to SigLIP's 64 tokens."""
    tower = TransformersTextEncoder(pretrained=source, revision=revision)
    path = locate_weights(source, revision)
    tower.load_state_dict(tower.read_pretrained(path))
    tower.eval().to(get_device())
    head = [read_state_dict(path)[f'text_model.head.{name}'].float() for name in ('weight', 'bias')]
    tower.tokenizer.enable_padding(pad_id=tower.pad_id, length=tower.fixed_length)
    encodings = tower.tokenizer.encode_batch_fast(list(words))
    tokens = torch.tensor([encoding.ids for encoding in encodings])
    final_states = [
        tower.model(input_ids=batch.to(get_device())).last_hidden_state[:, -1].cpu()
        for batch in tqdm(tokens.split(_SIGLIP_BATCH_SIZE), 'embedding common words', disable=None)
    ]
    return F.normalize(F.linear(torch.cat(final_states), *head), dim=1)
