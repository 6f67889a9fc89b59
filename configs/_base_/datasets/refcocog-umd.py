_base_ = './records.py'

_dataset_args = dict(data_root='data', image_root='coco/train2014')
_test_files = ['refcocog-umd/val.jsonl', 'refcocog-umd/test.jsonl']
train_dataloader = dict(dataset=dict(_dataset_args, ann_file='refcocog-umd/train.jsonl'))
val_dataloader = dict(dataset=dict(_dataset_args, ann_file='refcocog-umd/val.jsonl'))
test_dataloader = dict(dataset=dict(_dataset_args, ann_file=_test_files))
