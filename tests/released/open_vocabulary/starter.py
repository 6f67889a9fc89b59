# The starter's architecture on the tiny random towers in hub/.
_base_ = 'irvg_mm::irvg_plus/irvg-plus_owlvit_siglip2_starter.py'

_owlvit = dict(pretrained='tiny/owlvit', revision='0' * 40)
_text_architecture = dict(
    model_type='owlvit_text_model',
    hidden_size=8,
    intermediate_size=8,
    num_hidden_layers=1,
    num_attention_heads=2,
    vocab_size=24,
    bos_token_id=2,
    eos_token_id=3,
)
_words = 'a all blue both circle circles green left leftmost of on red right square squares the'
_pipeline = [dict(type='ResizeLongSide', size=96), dict(type='PackGroundingInputs')]
_dataset = dict(ann_file='data/expressions.jsonl', pipeline=_pipeline)

model = dict(
    data_preprocessor=dict(canvas=96, decode_side=96),
    image_encoder=dict(
        _owlvit, size=32, query_dims=8, describer=dict(pretrained='tiny/siglip', revision='0' * 40)
    ),
    text_encoder=dict(
        _owlvit,
        architecture=_text_architecture,
        tokenizer=_words.split(),
        describer=dict(pretrained=None, revision=None),
        describer_dims=8,
        num_words=16,
        lexicon='data/expressions.jsonl',
    ),
    adapter=dict(width=8),
    neck=dict(num_stages=1),
    decoder=dict(
        queries=dict(detector_dims=8, num_common=12, num_queries=6, role_dims=8, judge_dims=8),
        num_stages=1,
        hidden_dims=8,
    ),
)
train_dataloader = dict(batch_size=1, dataset=_dataset)
val_dataloader = dict(dataset=_dataset)
test_dataloader = dict(dataset=_dataset)
train_cfg = dict(max_epochs=2)
optim_wrapper = dict(optimizer=dict(lr=2e-2))
log_level = 'WARNING'
