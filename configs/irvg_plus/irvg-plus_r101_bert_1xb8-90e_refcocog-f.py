_base_ = './irvg-plus_r101_bert_1xb8-90e_refcocog-umd.py'

test_dataloader = dict(dataset=dict(ann_file='refcocog-f/test.jsonl'))
