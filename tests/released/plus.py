# IR-VG+ with two query sources, an adapter and buckets.
_base_ = './paper.py'

model = dict(
    data_preprocessor=dict(bucket_step=32),
    image_encoder=dict(num_objects=4),
    adapter=dict(type='TowerAdapter', width=8, pool=2),
    decoder=dict(
        queries=[dict(type='DetrQueries', object_dims=8), dict(type='PeakQueries', num_queries=3)],
        presence='none',
        num_stages=1,
    ),
)
val_evaluator = dict(calibrate=True)
custom_hooks = []
