# The model of starter.py, fine-tuned on two classes.
_base_ = 'irvg_mm::irvg_plus/irvg-plus_owlvit_siglip2_finetune.py'
load_from = 'starter-b8026e58.pth'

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
_classes = ['circle', 'square']
_pipeline = [dict(type='ResizeLongSide', size=96), dict(type='PackGroundingInputs')]
_dataset = dict(data_root='data', ann_file='classes.jsonl', pipeline=_pipeline)

model = dict(
    classes=_classes,
    finder=dict(width=16, detail_width=4, shortlist=12),
    data_preprocessor=dict(canvas=96, decode_side=96),
    image_encoder=dict(
        _owlvit,
        size=32,
        query_dims=8,
        describer=dict(pretrained='tiny/siglip', revision='0' * 40),
        detailer=dict(pretrained='tiny/dinov2', revision='0' * 40, size=32),
    ),
    text_encoder=dict(
        _owlvit,
        architecture=_text_architecture,
        tokenizer=_words.split(),
        describer=dict(pretrained=None, revision=None),
        describer_dims=8,
        num_words=16,
    ),
    adapter=dict(width=8),
    neck=dict(num_stages=1),
    decoder=dict(
        queries=dict(detector_dims=8, num_common=12, num_queries=6, role_dims=8, judge_dims=8),
        num_stages=1,
        hidden_dims=8,
    ),
)
train_dataloader = dict(batch_size=1, dataset=dict(_dataset, classes=_classes))
val_dataloader = dict(dataset=dict(_dataset, classes=_classes))
test_dataloader = dict(dataset=_dataset)
train_cfg = dict(max_epochs=2)
optim_wrapper = dict(optimizer=dict(lr=5e-2))
default_hooks = dict(checkpoint=dict(interval=1, max_keep_ckpts=2))
log_level = 'WARNING'
