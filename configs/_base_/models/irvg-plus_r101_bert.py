# PeakQueries, because the towers are trained and DETR's frozen heads would no longer match them.
_base_ = './irvg_r101_bert.py'

model = dict(
    # Few buckets, so few tower passes. Decoding at 960 pixels leaves about 640 after a crop.
    data_preprocessor=dict(bucket_step=160, decode_side=960),
    decoder=dict(queries=dict(type='PeakQueries', num_queries=10), presence='none'),
)

# Derived configs apply these, since MMEngine lets only one base define each dataloader.
_false_alarm_args = dict(false_alarms=['swap', 'edit'])
plus = dict(
    train=dict(batch_size=8, dataset=dict(_false_alarm_args, texts_per_photo=4)),
    val=dict(dataset=dict(_false_alarm_args, false_alarm_ratio=0.2)),
)
