import numpy as np
import pytest

from irvg_mm import GroundingInferencer
from irvg_mm.apis.config import CONFIG_ROOT, load_config
from irvg_mm.apis.model_zoo import load_model, locate_model
from irvg_mm.apis.train import train
from irvg_mm.checkpoint.io import compute_file_sha256
from irvg_mm.errors import InputError
from irvg_mm.records import read_records, write_records
from irvg_mm.utils.boxes import compute_box_iou
from irvg_mm.visualization.text import format_prediction

STARTER_COCO_TEMPLATE = CONFIG_ROOT / 'irvg_plus/irvg-plus_r50_minilm_finetune.py'


@pytest.fixture(scope='module')
def inferencer(real_data_root):
    return GroundingInferencer()


@pytest.fixture(scope='module')
def giraffes_path(real_data_root):
    return real_data_root / 'photos/images/coco_000000000072.jpg'


def test_starter_resolves_position_and_rejects_absent_category(inferencer, real_data_root):
    record = list(read_records(real_data_root / 'photos/train.jsonl'))[1]
    image_path = real_data_root / 'photos' / record.image
    texts = ['the left giraffe', 'the right giraffe', 'the left bus']
    left, right, bus = inferencer(image_path, texts=texts)['predictions']
    assert compute_box_iou(left['boxes'][0], record.boxes[0]) > 0.5
    assert compute_box_iou(right['boxes'][0], record.boxes[0]) < 0.5
    assert not bus['present']


def test_starter_rejects_noise_and_blank_images(inferencer):
    noise = np.random.default_rng(7).integers(0, 256, (200, 300, 3), dtype=np.uint8)
    texts = ['the person on the left', 'a white plate', 'the middle one']
    predictions = inferencer([noise, np.full_like(noise, 230)], texts=[texts] * 2)['predictions']
    assert [prediction['present'] for prediction in predictions] == [False] * 6


def test_starter_resolves_plurals_and_reports_unmatched_word(inferencer, giraffes_path):
    texts = ['a tree', 'both giraffes', 'the giraffe', 'the purple giraffe', 'a glorpy snarf']
    predictions = inferencer(giraffes_path, texts=texts)['predictions']
    assert [len(prediction['boxes']) for prediction in predictions] == [1, 2, 1, 0, 0]
    purple = predictions[3]
    assert purple['unmatched'][0] == 'purple'
    assert format_prediction(purple).startswith(
        '"the purple giraffe": not present: nothing here is "purple"'
    )
    assert inferencer.model.presence_threshold == 0.5


def test_starter_does_not_truncate_forty_words(inferencer, giraffes_path):
    [prediction] = inferencer(giraffes_path, texts='the giraffe ' * 19 + 'with umbrella')[
        'predictions'
    ]
    assert 'truncated' not in prediction and 'umbrella' in prediction['unmatched']


def test_bundled_models_have_expected_checksum_and_size():
    assert compute_file_sha256(locate_model('starter-coco')).startswith('4ed5fe79893b9fd9')
    assert locate_model('starter').stat().st_size < 15e6


def test_starter_accepts_only_latin_script(inferencer):
    texts = ['a glorpy snarf', 'le café', '7', '狗', 'собака', 'σκύλος', 'كلب', 'いぬ', '개', '!!']
    predictions = inferencer(np.zeros((99, 99, 3), np.uint8), texts=texts)['predictions']
    assert ['error' in prediction for prediction in predictions] == [False] * 3 + [True] * 7


def test_template_with_starter_weights_suggests_starter_coco(
    real_data_root, records_path, tmp_path
):
    overrides = {
        'train_dataloader.dataset.ann_file': str(records_path),
        'val_dataloader.dataset.ann_file': str(records_path),
        'work_dir': str(tmp_path / 'work'),
        'load_from': 'starter',
    }
    config = load_config(STARTER_COCO_TEMPLATE, overrides)
    with pytest.raises(InputError, match="needs load_from='starter-coco'"):
        train(config)


def test_template_loads_starter_coco_and_recalibrates(real_data_root, tmp_path):
    image_root, records_path = real_data_root / 'photos', tmp_path / 'records.jsonl'
    write_records(records_path, list(read_records(image_root / 'train.jsonl'))[2:4])
    config = load_config(STARTER_COCO_TEMPLATE)
    config.merge_from_dict({'work_dir': str(tmp_path), 'train_cfg.max_epochs': 1})
    for loader in (config.train_dataloader, config.val_dataloader):
        loader.dataset.update(ann_file=str(records_path), image_root=str(image_root))
    config.param_scheduler = None
    assert train(config).finetuned_from[0].startswith('starter-4ed5fe79')
    threshold = load_model(tmp_path / 'epoch_1.pth').model.presence_threshold
    assert threshold not in (0.5, pytest.approx(0.7817, abs=1e-4))
