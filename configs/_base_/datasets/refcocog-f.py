# The test set's false alarms are generated, not the authors': so scores are not comparable.
_base_ = './refcocog-umd.py'

train_dataloader = dict(dataset=dict(false_alarms='swap'))
# Edited validation expressions, at the test set's ratio of 2,000 to 9,602.
val_dataloader = dict(dataset=dict(false_alarms='edit', false_alarm_ratio=0.21))
test_dataloader = dict(dataset=dict(ann_file='refcocog-f/test.jsonl'))
