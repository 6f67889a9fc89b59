# IR-VG+, tiny, on generated scenes with plurals such as "both red circles".
_base_ = './irvg-plus_tiny_shapes.py'

_vocabulary = """
    a above all at below blue both bottom bottommost circle circles dot each every four green large
    left leftmost of on purple red right rightmost small square squares the three top topmost
    triangle triangles two white with without yellow
""".split()  # noqa: SIM905

model = dict(
    text_encoder=dict(tokenizer=_vocabulary),
    decoder=dict(several_targets=True, queries=dict(num_queries=8)),
)
train_dataloader = dict(dataset=dict(plurals=2, plural_false_alarms=1, texts_per_photo=11))
val_dataloader = dict(dataset=dict(plurals=1, plural_false_alarms=1))
test_dataloader = dict(dataset=dict(plurals=1, plural_false_alarms=1))
train_cfg = dict(max_epochs=5)
param_scheduler = [
    dict(type='LinearLR', start_factor=0.05, by_epoch=False, end=100),
    dict(type='CosineAnnealingLR', begin=2, end=5, eta_min=2e-5, convert_to_iter_based=True),
]
