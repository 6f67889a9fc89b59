_base_ = './records.py'

_dataset_args = dict(data_root='data', image_root='referit/images')
_test_files = ['referit/val.jsonl', 'referit/test.jsonl']
train_dataloader = dict(dataset=dict(_dataset_args, ann_file='referit/train.jsonl'))
val_dataloader = dict(dataset=dict(_dataset_args, ann_file='referit/val.jsonl'))
test_dataloader = dict(dataset=dict(_dataset_args, ann_file=_test_files))
