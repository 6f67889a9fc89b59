# The test set's false alarms are generated, not the authors': so scores are not comparable.
_base_ = './referit.py'

train_dataloader = dict(dataset=dict(false_alarms='swap'))
# Edited validation expressions, at the test set's ratio of 1,000 to 9,000.
val_dataloader = dict(dataset=dict(false_alarms='edit', false_alarm_ratio=0.11))
test_dataloader = dict(dataset=dict(ann_file='referit-f/test.jsonl'))
