import gc
import multiprocessing
import os
import shutil
import sys
from multiprocessing import forkserver
from pathlib import Path

import pytest

# Tests in these directories, or with these fixtures, get the `integration` marker.
INTEGRATION_DIRECTORIES = {
    'apis',
    'benchmark',
    'configs',
    'deployment',
    'devices',
    'engine',
    'released',
}
INTEGRATION_FIXTURES = {'browser', 'real_data_root', 'checkpoint'}


def pytest_addoption(parser):
    parser.addoption(
        '--device',
        choices=['cpu', 'cuda'],
        help='run tests/devices on this device, with slow tests',
    )


def pytest_configure(config):
    gc.set_threshold(50_000)  # Fewer collections while PyTorch is imported.
    if config.getoption('device') == 'cuda':
        import torch

        if not torch.cuda.is_available():
            raise pytest.UsageError(
                f'PyTorch {torch.__version__} finds no CUDA GPU, so no test ran; '
                '`make test-gpu DEVICE=cpu` runs the same tests on the CPU'
            )


def pytest_itemcollected(item):
    directory_name = item.path.relative_to(Path(__file__).parent).parts[0]
    if directory_name in INTEGRATION_DIRECTORIES or INTEGRATION_FIXTURES & {*item.fixturenames}:
        item.add_marker(pytest.mark.integration)


def pytest_runtest_setup(item):
    if item.get_closest_marker('slow') and not item.config.getoption('device'):
        pytest.skip('runs only with --device, as in `make test-gpu`')


@pytest.fixture(autouse=True)
def disable_yapf(monkeypatch):
    """Skip yapf, which takes longer to format a config than these tests take to train."""
    if module := sys.modules.get('mmengine.config.config'):
        monkeypatch.setattr(module, 'FormatCode', lambda text, **_: (text, False))


@pytest.fixture(scope='session')
def real_data_root():
    """The directory of real images and annotation files, which are not in the repository."""
    directory = os.environ.get('IRVG_TEST_DATA')
    if not directory or not Path(directory).is_dir():
        pytest.skip('IRVG_TEST_DATA is not set to a directory')
    return Path(directory).resolve()


@pytest.fixture(scope='module')
def browser():
    """Headless Chromium. A wider scope would leave its event loop running in other tests."""
    from playwright.sync_api import expect, sync_playwright

    if not (executable := shutil.which('chromium')):
        pytest.skip('chromium is not on the PATH')
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable)


@pytest.fixture(scope='session')
def drag_by_touch():
    """A function that drags one finger between two (x, y) positions of a page's viewport."""

    def drag(page, start, end, step_count=5):
        session = page.context.new_cdp_session(page)
        for step in range(step_count + 1):
            fraction = step / step_count
            x, y = (start[axis] + (end[axis] - start[axis]) * fraction for axis in (0, 1))
            event = {
                'type': 'touchMove' if step else 'touchStart',
                'touchPoints': [{'x': x, 'y': y}],
            }
            session.send('Input.dispatchTouchEvent', event)
        session.send('Input.dispatchTouchEvent', {'type': 'touchEnd', 'touchPoints': []})

    return drag


@pytest.fixture(scope='session')
def repository_root():
    return Path(__file__).resolve().parents[1]


@pytest.fixture(scope='session')
def forkserver_context():
    """A multiprocessing context whose processes inherit the slow imports."""
    forkserver.set_forkserver_preload(['preload'])
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(Path(__file__).parent)
        forkserver.ensure_running()
    context = multiprocessing.get_context('forkserver')
    # The fork server ignores a failed preload, which would make each job ten times slower.
    process = context.Process(target=exec, args=('import sys; sys.modules["preload"]', {}))
    process.start()
    process.join()
    assert process.exitcode == 0
    return context


@pytest.fixture(scope='session')
def make_tiny_config(repository_root):
    """A factory for the tiny config, reduced to a few steps, with dotted overrides."""
    from irvg_mm.apis.config import load_config
    from irvg_mm.compat import disable_config_formatting

    def make_config(work_dir='unused', **overrides):
        defaults = {
            'work_dir': str(work_dir),
            'log_level': 'WARNING',
            'train_dataloader.batch_size': 2,
            'train_dataloader.dataset.num_scenes': 6,
            'val_dataloader.dataset.num_scenes': 2,
            'test_dataloader.dataset.num_scenes': 3,
            'train_cfg.max_epochs': 2,
        }
        config = load_config(
            repository_root / 'configs/irvg/irvg_tiny_shapes.py', defaults | overrides
        )
        disable_config_formatting(config)
        return config

    return make_config


@pytest.fixture(scope='session')
def scene_vocabulary(make_tiny_config):
    """The sorted words of the tiny config's tokenizer, which are those of the generated scenes."""
    return tuple(make_tiny_config().model.text_encoder.tokenizer)


@pytest.fixture(scope='session')
def build_model(make_tiny_config):
    """A factory for the tiny model, with overrides relative to `model`."""
    import torch
    from mmdet.registry import MODELS
    from mmengine.registry import init_default_scope

    def build(**overrides):
        config = make_tiny_config(**{f'model.{key}': value for key, value in overrides.items()})
        init_default_scope('mmdet')
        torch.manual_seed(0)
        return MODELS.build(config.model)

    return build


@pytest.fixture(scope='session')
def make_batch():
    """A factory for a batch, from ((width, height), [(text, box, *masked_texts), ...]) pairs.

    `box` is a normalized xyxy box, a list of boxes, or None.
    """
    import numpy as np
    from mmengine.dataset import pseudo_collate

    from irvg_mm.datasets import Expression, PackGroundingInputs
    from irvg_mm.datasets.transforms import build_pipeline_input
    from irvg_mm.records import Record
    from irvg_mm.records.photos import DecodedImage

    def to_box_tuple(boxes):
        return tuple(boxes) if isinstance(boxes, list) else (boxes,) if boxes else ()

    def make_item(size, queries):
        image = np.random.default_rng(size).integers(0, 256, (*size[::-1], 3), dtype=np.uint8)
        expressions = [
            Expression(
                Record('image.jpg', text, None),
                text,
                to_box_tuple(box),
                masked_texts=tuple(masked_texts),
            )
            for text, box, *masked_texts in queries
        ]
        return PackGroundingInputs()(
            build_pipeline_input(DecodedImage.from_array(image), expressions)
        )

    return lambda *images: pseudo_collate([make_item(*image) for image in images])


@pytest.fixture(scope='session')
def checkpoint(make_tiny_config, tmp_path_factory):
    """The last checkpoint of the tiny config, trained for a few steps."""
    from irvg_mm.apis.train import train

    work_dir = tmp_path_factory.mktemp('trained')
    train(make_tiny_config(work_dir))
    return work_dir / 'epoch_2.pth'


@pytest.fixture
def records_path(tmp_path):
    """A records file of four noise images with three targets each."""
    import numpy as np
    from PIL import Image

    from irvg_mm.records import Record, write_records

    records = []
    for index, color in enumerate(['red', 'green', 'blue', 'white']):
        width, height = 120 + 20 * index, 100
        pixels = np.random.default_rng(index).integers(0, 256, (height, width, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(tmp_path / f'{index}.png')
        for shape_index, shape in enumerate(['circle', 'square', 'triangle']):
            box = (10.0 + 30 * shape_index, 20.0, 35.0 + 30 * shape_index, 60.0)
            records.append(Record(f'{index}.png', f'the {color} {shape}', (box,), width, height))
    write_records(tmp_path / 'records.jsonl', records)
    return tmp_path / 'records.jsonl'


@pytest.fixture(scope='session')
def bert_directory(tmp_path_factory, scene_vocabulary):
    """A five-layer BERT with random weights, saved with `save_pretrained`."""
    from transformers import BertConfig, BertModel, BertTokenizer

    directory = tmp_path_factory.mktemp('bert')
    words = ['[PAD]', '[UNK]', '[CLS]', '[SEP]', '[MASK]', *scene_vocabulary]
    vocabulary = {word: index for index, word in enumerate(words)}
    BertTokenizer(vocab=vocabulary).save_pretrained(directory)
    sizes = dict(hidden_size=16, intermediate_size=16, num_hidden_layers=5, num_attention_heads=2)
    BertModel(BertConfig(vocab_size=len(words), **sizes)).save_pretrained(directory)
    return directory


@pytest.fixture(scope='session')
def predict_candidates():
    """A function that returns (x1, y1, x2, y2, score) for each expression of a batch."""
    import torch

    def predict(model, batch):
        # The buffer enables presence prediction, as after training on absent targets.
        model.eval().trained_on_absent.fill_(1)
        with torch.no_grad():
            predictions = [sample.result.prediction for sample in model.test_step(batch)]
        return [(*prediction.candidate, prediction.score) for prediction in predictions]

    return predict


@pytest.fixture(scope='session')
def save_tiny_hub_model(tmp_path_factory, scene_vocabulary):
    """A function that saves a random `model_type` in hub format and returns its directory."""
    import json

    import transformers

    def save_model(model_type, **options):
        from tokenizers import Tokenizer, models, pre_tokenizers

        directory = tmp_path_factory.mktemp(model_type)
        sizes = dict(hidden_size=16, num_hidden_layers=1, num_attention_heads=2)
        vision_config = dict(sizes, intermediate_size=16, image_size=32, patch_size=8, **options)
        if model_type in ('siglip', 'clip', 'owlvit', 'owlv2'):
            token_ids = {
                word: index for index, word in enumerate(['<pad>', '<unk>', *scene_vocabulary])
            }
            backend = Tokenizer(models.WordLevel(token_ids, unk_token='<unk>'))
            backend.pre_tokenizer = pre_tokenizers.Whitespace()
            tokenizer = transformers.PreTrainedTokenizerFast(
                tokenizer_object=backend, pad_token='<pad>', unk_token='<unk>'
            )
            tokenizer.save_pretrained(directory)
            text_config = dict(sizes, intermediate_size=16, vocab_size=len(token_ids))
            config = transformers.AutoConfig.for_model(
                model_type, vision_config=vision_config, text_config=text_config
            )
        else:
            config = transformers.AutoConfig.for_model(model_type, **vision_config)
        transformers.AutoModel.from_config(config).save_pretrained(directory)
        normalization = dict(image_mean=[0.5, 0.4, 0.2], image_std=[0.2] * 3)
        preprocessor_config = dict(normalization, size=dict(height=32, width=32))
        (directory / 'preprocessor_config.json').write_text(json.dumps(preprocessor_config))
        return directory

    return save_model


@pytest.fixture(scope='session')
def tiny_starter_overrides(scene_vocabulary):
    """Dotted overrides that give the starter's architecture tiny random towers."""

    sizes = dict(hidden_size=16, intermediate_size=16, num_hidden_layers=2, num_attention_heads=2)
    vision_config = dict(sizes, image_size=32, patch_size=8, initializer_factor=1.0)
    return {
        'model.image_encoder': dict(
            pretrained=None,
            size=64,
            query_dims=16,
            architecture=dict(vision_config, model_type='owlvit_vision_model'),
            describer=dict(
                pretrained=None, architecture=dict(vision_config, model_type='siglip_vision_model')
            ),
        ),
        'model.text_encoder': dict(
            pretrained=None,
            architecture=dict(
                sizes, model_type='owlvit_text_model', bos_token_id=2, eos_token_id=3
            ),
            tokenizer=[*scene_vocabulary, 'both'],
            describer=dict(pretrained=None),
            describer_dims=16,
            num_words=20,
        ),
        'model.decoder.queries': dict(detector_dims=16, num_common=16, num_queries=8),
    }
