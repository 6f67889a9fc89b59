# Expressions with no target, one or several. The model needs `several_targets=True`.
_base_ = './records.py'

_dataset_args = dict(data_root='data', image_root='coco/train2014')
_test_files = ['grefcoco/val.jsonl', 'grefcoco/testA.jsonl', 'grefcoco/testB.jsonl']
train_dataloader = dict(dataset=dict(_dataset_args, ann_file='grefcoco/train.jsonl'))
val_dataloader = dict(dataset=dict(_dataset_args, ann_file='grefcoco/val.jsonl'))
test_dataloader = dict(dataset=dict(_dataset_args, ann_file=_test_files))
