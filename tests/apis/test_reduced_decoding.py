import json

import numpy as np
import pytest
from PIL import ExifTags, Image

from irvg_mm import GroundingInferencer
from irvg_mm.apis.train import evaluate, train
from irvg_mm.cli.main import main
from irvg_mm.records import Record, read_records, write_records
from irvg_mm.records.photos import decode_image, read_photo


def save_image(path, orientation=1):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    noise = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)
    Image.fromarray(noise).resize((803, 600)).save(path, exif=exif)
    return path


@pytest.mark.parametrize(
    ('name', 'orientation', 'decode_size', 'decoded_shape', 'original_size'),
    [
        ('a.jpg', 1, 100, (75, 101), (803, 600)),
        ('a.jpg', 6, 200, (201, 150), (600, 803)),
        ('a.jpg', 1, 402, (600, 803), (803, 600)),
        ('a.png', 1, 100, (600, 803), (803, 600)),
        ('a.tif', 6, 100, (803, 600), (600, 803)),
    ],
)
def test_decode_image_downscales_only_jpeg_and_reports_original_size(
    tmp_path, name, orientation, decode_size, decoded_shape, original_size
):
    path = save_image(tmp_path / name, orientation)
    image = decode_image(path, decode_size)
    assert image.pixels.shape[:2] == decoded_shape and (image.width, image.height) == original_size
    expected = np.asarray(Image.fromarray(read_photo(path)).resize(decoded_shape[::-1]))
    assert np.abs(expected - image.pixels.astype(int)).mean() < 4


def test_train_test_and_predict_use_same_decode_size(make_tiny_config, tmp_path, capsys):
    image_path, records_path = save_image(tmp_path / 'a.jpg', 6), tmp_path / 'records.jsonl'
    write_records(records_path, [Record('a.jpg', 'a dot', ((300, 400, 600, 803),), 600, 803)] * 2)
    predictions_path = tmp_path / 'predictions.jsonl'
    overrides = {
        'model.data_preprocessor.decode_side': 50,
        'train_cfg.max_epochs': 1,
        'test_evaluator.out_file': str(predictions_path),
    }
    config = make_tiny_config(tmp_path, **overrides)
    pipeline = config.test_dataloader.dataset.pipeline
    dataset_config = dict(type='GroundingDataset', ann_file=str(records_path), pipeline=pipeline)
    config.train_dataloader.dataset = dataset_config
    config.test_dataloader.dataset = dict(dataset_config, test_mode=True)
    train_dataset = train(config).train_dataloader.dataset
    assert train_dataset.decode_side == 96  # raised to the canvas size
    assert train_dataset[0]['data_samples'].expressions[0].boxes[0] == (0.5, 400 / 803, 1, 1)

    checkpoint = tmp_path / 'epoch_1.pth'
    evaluate(config, checkpoint)
    expected_box = json.loads(predictions_path.read_text().splitlines()[0])['candidate']
    inferencer = GroundingInferencer(checkpoint)
    reduced_result = inferencer(image_path, texts='a dot', return_vis=True)
    stream_prediction = next(inferencer.stream(read_records(records_path)))
    capsys.readouterr()
    main(['predict', str(image_path), 'a dot', '--model', str(checkpoint), '--json'])
    cli_prediction = json.loads(capsys.readouterr().out)
    for prediction in (reduced_result['predictions'][0], stream_prediction, cli_prediction):
        assert prediction['candidate'] == pytest.approx(expected_box, abs=0.011)
    full_size_result = inferencer(read_photo(image_path), texts='a dot', return_vis=True)
    assert full_size_result['predictions'][0]['candidate'] != expected_box
    assert full_size_result['visualization'][0].shape == reduced_result['visualization'][0].shape
