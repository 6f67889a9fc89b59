# The three files that `irvg split RECORDS --output-dir data/custom` writes.
_base_ = './records.py'

_dataset_args = dict(data_root='data/custom', image_root=None, false_alarms=['swap', 'edit'])
train_dataloader = dict(dataset=dict(_dataset_args, ann_file='train.jsonl'))
val_dataloader = dict(dataset=dict(_dataset_args, ann_file='calibration.jsonl'))
test_dataloader = dict(dataset=dict(_dataset_args, ann_file='test.jsonl', false_alarms=None))
