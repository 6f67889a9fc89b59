_base_ = './irvg-plus_r101_bert_1xb8-90e_referit.py'

test_dataloader = dict(dataset=dict(ann_file='referit-f/test.jsonl'))
