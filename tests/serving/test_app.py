import os
import signal
import socket
import sys
from contextlib import closing, contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import AsyncMock
from urllib.error import HTTPError
from urllib.request import ProxyHandler, build_opener

import numpy as np
import pytest
from PIL import Image

from irvg_mm import GroundingInferencer
from irvg_mm.cli.main import main
from irvg_mm.errors import SIGNAL_EXIT_STATUS_OFFSET
from irvg_mm.records import Prediction
from irvg_mm.serving import create_listener

gradio_client = pytest.importorskip('gradio_client')
app = pytest.importorskip('irvg_mm.serving.app')
pytestmark = pytest.mark.filterwarnings('ignore:::gradio.queueing')

NO_IMAGE_HTML = '<p class="message">Drop an image first.</p>'
EXPIRED_IMAGE_HTML = f'<p class="message">{app._EXPIRED_IMAGE_MESSAGE}</p>'
open_url = build_opener(ProxyHandler({})).open


@contextmanager
def connect_to_new_app(inferencer):
    with create_listener('127.0.0.1', 0) as listener:
        port = listener.getsockname()[1]
    with (
        app.launch_app(inferencer, '127.0.0.1', port) as url,
        closing(gradio_client.Client(url, verbose=False, analytics_enabled=False)) as client,
    ):
        yield client


def request_html(client, image_path, text, threshold=0.0, heatmaps=False):
    upload = image_path and gradio_client.handle_file(image_path)
    return client.predict(upload, text, threshold, heatmaps, api_name='/find')['html']


@pytest.fixture(scope='module')
def inferencer(checkpoint):
    return GroundingInferencer(checkpoint)


@pytest.fixture(scope='module')
def client(inferencer):
    with connect_to_new_app(inferencer) as client:
        yield client


@pytest.fixture
def image_path(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (60, 90, 4), dtype=np.uint8)
    Image.fromarray(pixels).save(tmp_path / 'transparent.png')
    return tmp_path / 'transparent.png'


@pytest.fixture
def unfetched_url(monkeypatch):
    """The URL of a local socket. The test fails if Gradio tries to download it.

    Gradio never connects to private addresses, so its download functions are mocked as well.
    """
    download = AsyncMock(side_effect=OSError)
    monkeypatch.setattr('gradio.processing_utils.async_ssrf_protected_download', download)
    monkeypatch.setattr('gradio.routes.secure_url_stream_response', download)
    with socket.create_server(('127.0.0.1', 0)) as listener:
        yield f'http://127.0.0.1:{listener.getsockname()[1]}/image.png'
        download.assert_not_called()
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_results_match_inferencer(client, inferencer, image_path):
    texts = ['<b>a circle</b>', 'the ' * 50 + 'square']
    lines = inferencer(image_path, texts=texts, pred_score_thr=0)['predictions']
    cards = request_html(client, image_path, '\n\n'.join(texts)).split('<article>')[1:]
    for line, card in zip(lines, cards, strict=True):
        assert f'present, score {line["score"]:.3f}' in card
        assert str([round(value) for value in line['boxes'][0]]) in card
    assert ['too long' in card for card in cards] == [False, True]
    assert '<b>a circle' not in cards[0] and '&lt;b&gt;a circle' in cards[0]


def test_threshold_controls_presence(client, image_path):
    assert 'not present' in request_html(client, image_path, 'a circle', threshold=1.0)
    assert 'not present' not in request_html(client, image_path, 'a circle', threshold=0.0)


def test_initial_slider_value_applies_unrounded_threshold(inferencer, image_path, monkeypatch):
    (prediction,) = inferencer(image_path, texts='a circle')['predictions']
    for offset, is_present in ((1e-7, False), (-1e-7, True)):
        threshold = prediction['score'] + offset
        monkeypatch.setattr(inferencer.model, 'presence_threshold', threshold)
        slider_value = app._round_threshold(threshold)
        html = app._render_results(inferencer, str(image_path), ['a circle'], slider_value, False)
        assert ('not present' not in html) == is_present


@pytest.mark.parametrize(('heatmaps', 'image_count'), [(False, 1), (True, 3)])
def test_heatmaps_add_panels(client, image_path, heatmaps, image_count):
    html = request_html(client, image_path, 'a circle', heatmaps=heatmaps)
    assert html.count('<img') == image_count


@pytest.mark.parametrize(
    ('score', 'threshold', 'expected'),
    [(0.735, 0.74, '0.735'), (0.73996, 0.74, '0.73996'), (0.7404, 0.7403, '0.7404')],
)
def test_format_score_does_not_cross_threshold(score, threshold, expected):
    assert app._format_score(score, threshold) == expected


def test_card_shows_every_box_or_unmatched_words():
    fields = {'other_detections': (((100, 50, 150, 100), 0.6),), 'mismatched_words': ('<red>',)}
    prediction = Prediction('a.png', 'both', True, 0.8, (20, 10, 40, 50), **fields)
    present, absent = (
        app._render_card(prediction.with_threshold(value).to_json(), '', (200, 100), {}, value)
        for value in (0.5, 0.9)
    )
    assert 'inset:10.00% 80.00% 50.00% 10.00%"><b>1' in present
    assert 'inset:50.00% 25.00% 0.00% 50.00%"><b>2' in present
    assert 'box 2: [100, 50, 150, 100]' in present
    assert 'nothing here is &quot;&lt;red&gt;&quot;' in absent and 'inset' not in absent


def test_invalid_input_shows_error_message(client, image_path, tmp_path):
    (tmp_path / 'notes.png').write_text('not an image')
    assert '>notes.png: corrupt' in request_html(client, tmp_path / 'notes.png', 'a')
    assert request_html(client, None, 'a') == NO_IMAGE_HTML
    for text in (' ', 'a\n' * 21):
        assert '1 to 20 expressions' in request_html(client, image_path, text)
    assert '10,000 characters' in request_html(client, image_path, 'a' * 10_001)
    assert 'from 0 to 1' in request_html(client, image_path, 'a', threshold=7)


def test_invalid_expression_does_not_affect_others(client, image_path):
    html = request_html(client, image_path, '!!\nthe circle\n狗')
    punctuation, valid, chinese = html.split('<article>')[1:]
    assert 'no letter' in punctuation and 'score' in valid and 'not trained on' in chinese
    assert html.count('<img') == 1


def test_app_serves_only_uploads_and_deletes_them(inferencer, image_path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv('GRADIO_ALLOWED_PATHS', str(tmp_path))
    monkeypatch.setattr('tempfile.tempdir', str(tmp_path))
    monkeypatch.setattr(app, 'MAX_UPLOAD_BYTES', 50_000)
    Path('large.png').write_bytes(bytes(50_001))
    with connect_to_new_app(inferencer) as client:
        assert client.config['analytics_enabled'] is False
        assert 'score' in request_html(client, image_path, 'a')
        (upload,) = tmp_path.glob('irvg-app-*/*/transparent.png')
        assert open_url(f'{client.src}gradio_api/file={upload}').read() == image_path.read_bytes()
        with pytest.raises(ValueError, match='exceeds the maximum file size'):
            request_html(client, 'large.png', 'a')
        with pytest.raises(HTTPError, match='403'):
            open_url(f'{client.src}gradio_api/file={image_path}')
        response = client.predict({'path': str(image_path)}, 'a', 0, False, api_name='/find')
        assert response['html'] == EXPIRED_IMAGE_HTML
    assert not list(tmp_path.glob('irvg-app-*'))


@pytest.mark.parametrize('input_index', range(4))
def test_url_input_is_not_fetched(client, unfetched_url, input_index):
    inputs = [None, 'a', 0, False]
    inputs[input_index] = gradio_client.handle_file(unfetched_url)
    assert client.predict(*inputs, api_name='/find')['html'] in (NO_IMAGE_HTML, EXPIRED_IMAGE_HTML)


@pytest.mark.parametrize('route', ['file=', 'file/'])
def test_file_route_does_not_proxy_url(client, unfetched_url, route):
    with pytest.raises(HTTPError, match='403'):
        open_url(f'{client.src}gradio_api/{route}{unfetched_url}')


def test_video_conversion_route_is_blocked(client):
    with pytest.raises(HTTPError, match='403'):
        open_url(f'{client.src}gradio_api/process_recording', data=b'')


def test_cli_reports_used_port_and_missing_extra_in_one_line(capfd, monkeypatch):
    with socket.create_server(('127.0.0.1', 0)) as listener:
        assert main(['app', '--port', str(listener.getsockname()[1])]) == 2
    monkeypatch.setitem(sys.modules, 'gradio', None)
    assert main(['app']) == 2
    port_error, extra_error = capfd.readouterr().err.splitlines()
    assert 'already in use' in port_error and '.[app]' in extra_error


@pytest.mark.parametrize('signal_number', [signal.SIGTERM, signal.SIGHUP])
def test_termination_signal_deletes_uploads(checkpoint, monkeypatch, signal_number):
    upload_directories = []

    def send_signal(_seconds):
        upload_directories.append(Path(os.environ['GRADIO_TEMP_DIR']))
        signal.raise_signal(signal_number)

    monkeypatch.setattr('irvg_mm.cli.app.time', SimpleNamespace(sleep=send_signal))
    previous_handler = signal.signal(signal_number, signal.SIG_DFL)  # `nohup` ignores SIGHUP.
    try:
        with pytest.raises(SystemExit) as exit_info:
            main(['app', '--model', str(checkpoint), '--port', '0'])
    finally:
        signal.signal(signal_number, previous_handler)
    assert exit_info.value.code == SIGNAL_EXIT_STATUS_OFFSET + signal_number
    assert not upload_directories[0].exists()
