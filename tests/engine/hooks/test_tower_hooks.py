import pytest
import torch
from PIL import Image

from irvg_mm.apis.train import build_runner

NUM_IMAGES = 4
NUM_VIEWS = 2 * NUM_IMAGES  # each image and its horizontal flip
NUM_TRAINING_SAMPLES = 2 * 12  # epochs times records


@pytest.fixture
def train_frozen(make_tiny_config, checkpoint, records_path, tmp_path):
    """A function that trains with frozen towers, and returns (weights, encoded image count)."""

    def run_training(use_cache=True, size=96, load_from=checkpoint, transforms=()):
        hooks = [dict(type='FreezeTowersHook', epochs=None)]
        hooks += [dict(type='FeatureCacheHook', folder=str(tmp_path / 'cache'))] * use_cache
        no_validation = dict(val_cfg=None, val_dataloader=None, val_evaluator=None)
        config = make_tiny_config(tmp_path / 'work', custom_hooks=hooks, **no_validation)
        config.optim_wrapper.optimizer = dict(type='SGD', lr=0.01)
        config.load_from = str(load_from)
        pipeline = [dict(type='ResizeLongSide', size=size), dict(type='TextAwareFlip'), *transforms]
        config.train_dataloader.dataset = dict(
            type='GroundingDataset',
            ann_file=str(records_path),
            pipeline=[*pipeline, dict(type='MaskReferences'), dict(type='PackGroundingInputs')],
        )
        runner, batch_sizes = build_runner(config), []
        runner.model.towers['image'].register_forward_hook(
            lambda _, inputs, __: batch_sizes.append(len(inputs[0]))
        )
        return runner.train().state_dict(), sum(batch_sizes)

    return run_training


def test_feature_cache_reduces_forward_passes_and_preserves_weights(train_frozen):
    uncached_weights, uncached_count = train_frozen(use_cache=False)
    cold_weights, cold_count = train_frozen()
    warm_weights, warm_count = train_frozen()
    assert (uncached_count, warm_count) == (NUM_TRAINING_SAMPLES, 0)
    assert NUM_IMAGES < cold_count <= NUM_VIEWS
    torch.testing.assert_close(cold_weights, uncached_weights, atol=1e-5, rtol=0)
    torch.testing.assert_close(warm_weights, cold_weights, atol=0, rtol=0)


def test_feature_cache_invalidates_on_image_pipeline_or_weight_change(
    train_frozen, checkpoint, tmp_path
):
    view_count = train_frozen()[1]
    Image.open(tmp_path / '0.png').rotate(180).save(tmp_path / '0.png')
    assert 1 <= train_frozen()[1] <= 2
    assert train_frozen(size=80)[1] == view_count
    contents = torch.load(checkpoint)
    contents['state_dict']['network.image_encoder.projection.bias'] += 0.1
    torch.save(contents, tmp_path / 'changed.pth')
    assert train_frozen(size=80, load_from=tmp_path / 'changed.pth')[1] == view_count
    assert len(list(tmp_path.glob('cache/*/*'))) <= NUM_VIEWS


def test_feature_cache_skips_random_pipeline(train_frozen, tmp_path, capfd):
    assert train_frozen(transforms=[dict(type='ColourJitter')])[1] == NUM_TRAINING_SAMPLES
    assert 'ColourJitter is a random transform' in capfd.readouterr().err
    assert not (tmp_path / 'cache').exists()
