import io
import json
import os
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from http.client import HTTPConnection

import numpy as np
import pytest
from PIL import Image

from irvg_mm import GroundingInferencer
from irvg_mm.cli import serve
from irvg_mm.cli.main import build_command_parser, main

uvicorn = pytest.importorskip('uvicorn')
server = pytest.importorskip('irvg_mm.serving.server')

MULTIPART_HEADERS = {'Content-Type': 'multipart/form-data; boundary=test-boundary'}
TEXT_FIELD = ('text', 'the red circle')


def make_png(seed=0, size=64):
    stream = io.BytesIO()
    pixels = np.random.default_rng(seed).integers(0, 256, (size, size, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(stream, 'PNG')
    return stream.getvalue()


IMAGE_FIELD = ('photo', make_png())


def encode_form(*fields):
    """Encode (name, value) pairs as multipart. A bytes value becomes a file named a.png."""
    parts = []
    for name, value in fields:
        is_file = isinstance(value, bytes)
        file_name, data = ('; filename=a.png', value) if is_file else ('', value.encode())
        header = (
            f'--test-boundary\r\nContent-Disposition: form-data; name="{name}"{file_name}\r\n\r\n'
        )
        parts += [header.encode(), data, b'\r\n']
    return b''.join([*parts, b'--test-boundary--\r\n'])


def send_request(port, path, data=None, headers=None):
    with closing(HTTPConnection('127.0.0.1', port, timeout=20)) as connection:
        connection.request('GET' if data is None else 'POST', path, data, headers or {})
        response = connection.getresponse()
        return response.status, json.load(response), response.headers


def post_form(port, *fields, **headers):
    return send_request(port, '/v1/ground', encode_form(*fields), MULTIPART_HEADERS | headers)


def wait_until(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@contextmanager
def run_server(inferencer, **options):
    defaults = dict(token=None, loopback_host='127.0.0.1', queue_size=4, batch_size=1)
    app = server.create_server_app(inferencer, **defaults | options)
    uvicorn_server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws='none'))
    with socket.create_server(('127.0.0.1', 0)) as listener:
        thread = threading.Thread(target=uvicorn_server.run, args=([listener],))
        thread.start()
        try:
            yield listener.getsockname()[1]
        finally:
            uvicorn_server.should_exit = True
            thread.join()


@pytest.fixture(scope='module')
def inferencer(checkpoint):
    return GroundingInferencer(checkpoint)


@pytest.fixture(scope='module')
def port(inferencer):
    with run_server(inferencer) as port:
        yield port


@pytest.fixture
def model_gate(inferencer, monkeypatch):
    """An event that blocks the model until it is set. `batch_sizes` logs each call."""
    model_gate, run_requests = threading.Event(), inferencer.run_requests
    model_gate.batch_sizes = []

    def run_when_set(requests, options):
        model_gate.batch_sizes.append(options.batch_size)
        assert model_gate.wait(20)
        return run_requests(requests, options)

    monkeypatch.setattr(inferencer, 'run_requests', run_when_set)
    return model_gate


@pytest.mark.parametrize('threshold', [None, '0', '1'])
def test_predictions_match_cli(port, checkpoint, threshold, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / 'a.png').write_bytes(IMAGE_FIELD[1])
    flags = ['--model', str(checkpoint), '--json'] + ['--threshold', threshold] * bool(threshold)
    assert main(['predict', 'a.png', TEXT_FIELD[1], 'a blue square', *flags]) == 0
    lines = list(map(json.loads, capsys.readouterr().out.splitlines()))
    fields = [IMAGE_FIELD, TEXT_FIELD, ('text', 'a blue square')] + [
        ('threshold', threshold)
    ] * bool(threshold)
    assert post_form(port, *fields)[:2] == (200, {'predictions': lines})
    assert server.Prediction(**lines[0]).model_fields_set == set(lines[0])


@pytest.mark.parametrize(
    ('fields', 'message'),
    [
        ([('photo', b'not an image'), TEXT_FIELD], 'a.png: corrupt'),
        ([('photo', make_png()[:2000]), TEXT_FIELD], 'truncated'),
        ([('photo', 'a.png'), TEXT_FIELD], 'a URL or a path is not opened'),
        ([TEXT_FIELD], 'upload one file'),
        ([IMAGE_FIELD, IMAGE_FIELD, TEXT_FIELD], 'upload one file'),
        ([IMAGE_FIELD], 'field named text'),
        ([IMAGE_FIELD, ('text', b'a file')], 'field named text'),
        ([IMAGE_FIELD, TEXT_FIELD, ('text', '?!')], 'no letter or digit'),
        ([IMAGE_FIELD, ('text', 'красный круг')], 'Cyrillic'),
        ([IMAGE_FIELD, *[TEXT_FIELD] * 21], 'the limit is 20'),
        ([IMAGE_FIELD, *[TEXT_FIELD] * 101], 'there are 101 texts; the limit is 20'),
        ([IMAGE_FIELD, *[TEXT_FIELD] * 1001], 'the limit is 20'),
        ([*[IMAGE_FIELD] * 3, TEXT_FIELD], 'upload one file'),
        ([IMAGE_FIELD, ('text', 'a' * 2**21)], '10,000 characters'),
        ([IMAGE_FIELD, ('text', 'a' * 10_001)], '10,000 characters'),
        ([IMAGE_FIELD, TEXT_FIELD, ('threshold', 'high')], 'the threshold'),
        ([IMAGE_FIELD, TEXT_FIELD, ('threshold', 'nan')], 'the threshold'),
        ([IMAGE_FIELD, TEXT_FIELD, ('threshold', '1.5')], 'the threshold'),
        ([IMAGE_FIELD, TEXT_FIELD, ('threshold', '')], 'the threshold'),
        ([IMAGE_FIELD, TEXT_FIELD, ('threshold', '0'), ('threshold', '1')], 'the threshold'),
        ([], 'upload one file'),
        ([IMAGE_FIELD, TEXT_FIELD, ('treshold', '0.5')], 'unknown field'),
    ],
)
def test_invalid_field_returns_422_with_reason(port, fields, message):
    status, response, _ = post_form(port, *fields)
    assert status == 422
    assert message in response['detail']


def test_non_multipart_body_is_rejected(port):
    assert send_request(port, '/v1/ground', b'{}', {'Content-Type': 'application/json'})[0] == 415
    assert send_request(port, '/v1/ground', b'nonsense', MULTIPART_HEADERS)[0] == 400


def test_query_parameter_returns_422(port):
    body = encode_form(IMAGE_FIELD, TEXT_FIELD)
    status, response, _ = send_request(port, '/v1/ground?threshold=1', body, MULTIPART_HEADERS)
    assert status == 422 and 'query parameter "threshold"' in response['detail']


@pytest.mark.parametrize(
    ('suffix', 'expected_status'),
    [(b'', 400), (b'\r\n--test-boundary\r\n', 400), (b'\r\n--test-boundary--', 200)],
)
def test_form_requires_closing_delimiter(port, suffix, expected_status):
    body = encode_form(IMAGE_FIELD, TEXT_FIELD, TEXT_FIELD)
    body = body.removesuffix(b'\r\n--test-boundary--\r\n') + suffix
    assert send_request(port, '/v1/ground', body, MULTIPART_HEADERS)[0] == expected_status


def test_request_of_disconnected_client_is_dropped(inferencer, model_gate, monkeypatch):
    worker = server._InferenceWorker(inferencer, batch_size=1)
    monkeypatch.setattr(server, '_InferenceWorker', lambda *_: worker)
    body = encode_form(IMAGE_FIELD, TEXT_FIELD)
    with run_server(inferencer) as port, ThreadPoolExecutor(1) as pool:
        running_request = pool.submit(post_form, port, IMAGE_FIELD, TEXT_FIELD)
        wait_until(lambda: model_gate.batch_sizes)
        for _ in range(5):  # More than `queue_size`, so each must release its slot.
            with closing(HTTPConnection('127.0.0.1', port)) as connection:
                connection.request('POST', '/v1/ground', body, MULTIPART_HEADERS)
                wait_until(lambda: worker._queue)
            wait_until(lambda: not worker._queue)
        model_gate.set()
        assert running_request.result()[0] == post_form(port, IMAGE_FIELD, TEXT_FIELD)[0] == 200
    assert model_gate.batch_sizes == [1, 1]


def test_oversized_body_is_rejected_before_it_ends(port, monkeypatch):
    oversized_headers = MULTIPART_HEADERS | {'Content-Length': str(server.MAX_UPLOAD_BYTES + 1)}
    status, response, _ = send_request(port, '/v1/ground', b'', oversized_headers)
    assert (status, '30 MiB' in response['detail']) == (413, True)

    monkeypatch.setattr(server, 'MAX_UPLOAD_BYTES', 1000)
    incomplete_body = b'800\r\n' + encode_form(IMAGE_FIELD)[:0x800] + b'\r\n'
    chunked = MULTIPART_HEADERS | {'Transfer-Encoding': 'chunked'}
    assert send_request(port, '/v1/ground', incomplete_body, chunked)[0] == 413


def test_stalled_upload_times_out(port, monkeypatch):
    monkeypatch.setattr(server, 'UPLOAD_TIMEOUT_SECONDS', 0.05)
    assert (
        send_request(port, '/v1/ground', b'--', MULTIPART_HEADERS | {'Content-Length': '99'})[0]
        == 408
    )


def test_upload_is_not_spooled_to_disk(port, monkeypatch):
    monkeypatch.delattr('tempfile.TemporaryFile')
    image = make_png(size=700)
    assert len(image) > 2**20
    assert post_form(port, ('photo', image), TEXT_FIELD)[0] == 200


def test_loopback_server_rejects_foreign_host_header(port):
    for path in ('/health', '/openapi.json'):
        for host in ('localhost', f'LOCALHOST:{port}', f'[::1]:{port}', '[::1]'):
            assert send_request(port, path, headers={'Host': host})[0] == 200
        for host in ('foreign.test', 'localhost.foreign.test', '127.0.0.1.foreign.test:80'):
            assert send_request(port, path, headers={'Host': host})[0] == 403
    assert post_form(port, IMAGE_FIELD, TEXT_FIELD, Host='foreign.test')[0] == 403


def test_openapi_schema_is_served_without_docs_pages(port):
    openapi = send_request(port, '/openapi.json')[1]
    ground = openapi['paths']['/v1/ground']['post']
    reference = ground['requestBody']['content']['multipart/form-data']['schema']['$ref']
    schema = openapi['components']['schemas'][reference.rpartition('/')[2]]
    assert list(schema['properties']) == ['photo', 'text', 'threshold']
    assert 'Predictions' in json.dumps(ground['responses']['200'])
    assert send_request(port, '/docs')[0] == send_request(port, '/redoc')[0] == 404


def test_token_protects_ground_but_not_health(inferencer):
    with run_server(inferencer, token='secret', loopback_host=None) as port:
        assert post_form(port, IMAGE_FIELD, TEXT_FIELD)[0] == 401
        for header in ('Bearer secre', 'Bearer sécret', 'Basic secret', 'secret'):
            assert post_form(port, IMAGE_FIELD, TEXT_FIELD, Authorization=header)[0] == 401
        assert (
            post_form(
                port, IMAGE_FIELD, TEXT_FIELD, Authorization='Bearer secret', Host='robot.test'
            )[0]
            == 200
        )
        assert send_request(port, '/health')[0] == 200


def test_full_queue_returns_503_and_queued_requests_are_batched(inferencer, model_gate):
    images = [make_png(1), make_png(2), b'not an image', make_png(3)]
    with run_server(inferencer, queue_size=5, batch_size=8) as port, ThreadPoolExecutor(5) as pool:
        futures = []
        for image in images:
            futures.append(pool.submit(post_form, port, ('photo', image), TEXT_FIELD))
            wait_until(lambda: model_gate.batch_sizes)
        time.sleep(0.3)
        other_threshold_future = pool.submit(
            post_form, port, IMAGE_FIELD, TEXT_FIELD, ('threshold', '1')
        )
        time.sleep(0.3)
        status, _, headers = post_form(port, IMAGE_FIELD, TEXT_FIELD)
        assert (status, headers['Retry-After']) == (503, '1')
        assert send_request(port, '/health')[:2] == (200, {'status': 'ok'})
        model_gate.set()
        assert [future.result()[0] for future in futures] == [200, 200, 422, 200]
        assert other_threshold_future.result()[0] == 200
        assert model_gate.batch_sizes == [1, 3, 1]
        for index in (1, 3):
            (unbatched,) = post_form(port, ('photo', images[index]), TEXT_FIELD)[1]['predictions']
            (batched,) = futures[index].result()[1]['predictions']
            assert batched['candidate'] == pytest.approx(unbatched['candidate'], abs=0.02)


def test_server_survives_model_exception(port, inferencer, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(inferencer, 'run_requests', lambda *_: 1 / 0)
        assert post_form(port, IMAGE_FIELD, TEXT_FIELD)[0] == 500
    assert post_form(port, IMAGE_FIELD, TEXT_FIELD)[0] == 200


def test_sigterm_completes_active_requests(inferencer, model_gate, monkeypatch):
    monkeypatch.setattr(serve, 'load_inferencer', lambda _: inferencer)
    monkeypatch.setenv('IRVG_TOKEN', 'secret')
    listener = socket.create_server(('127.0.0.1', 0))
    monkeypatch.setattr(socket, 'create_server', lambda *_, **__: listener)
    port = listener.getsockname()[1]

    def send_sigterm_during_request():
        try:
            assert post_form(port, IMAGE_FIELD, TEXT_FIELD)[0] == 401
            future = pool.submit(
                post_form, port, IMAGE_FIELD, TEXT_FIELD, Authorization='Bearer secret'
            )
            wait_until(lambda: model_gate.batch_sizes)
        finally:
            os.kill(os.getpid(), signal.SIGTERM)
        wait_until(lambda: listener.fileno() == -1)
        time.sleep(0.3)
        assert not reraised_signals
        model_gate.set()
        return future.result()[0]

    reraised_signals = []
    previous_handler = signal.signal(
        signal.SIGTERM, lambda signal_number, _: reraised_signals.append(signal_number)
    )
    try:
        with ThreadPoolExecutor(2) as pool:
            status = pool.submit(send_sigterm_during_request)
            serve.run(build_command_parser('serve').parse_args(['--port', '0']))
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
    assert (status.result(), reraised_signals) == (200, [signal.SIGTERM])


def test_non_loopback_host_requires_token_or_flag(monkeypatch):
    parse = build_command_parser('serve').parse_args
    monkeypatch.setenv('IRVG_TOKEN', ' ')
    with pytest.raises(ValueError, match='set IRVG_TOKEN'):
        serve._read_token(parse([]), is_loopback=False)
    assert serve._read_token(parse(['--no-token']), is_loopback=False) is None
    assert serve._read_token(parse([]), is_loopback=True) is None
    monkeypatch.setenv('IRVG_TOKEN', 'secret\n')
    assert serve._read_token(parse([]), is_loopback=False) == 'secret'


def test_invalid_arguments_are_rejected_before_loading_model(port, monkeypatch, capsys):
    monkeypatch.delattr(serve, 'load_inferencer')
    for flags, message in [
        (f'--port {port}', 'cannot listen'),
        ('--port 70000', '0 to 65535'),
        ('--queue-size 0', 'at least 1'),
        ('model.pth', '--model'),
    ]:
        assert main(['serve', *flags.split()]) == 2
        assert message in capsys.readouterr().err
