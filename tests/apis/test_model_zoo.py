import hashlib
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import yaml

from irvg_mm.apis import model_zoo
from irvg_mm.apis.model_zoo import locate_model
from irvg_mm.errors import InputError

MODEL_BYTES = b'weights' * 1000
SHA256 = hashlib.sha256(MODEL_BYTES).hexdigest()
FILE_NAME = f'm-{SHA256[:8]}.pth'


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Serve MODEL_BYTES for any path, except under /missing/ and /truncated/."""
    monkeypatch.setattr('torch.hub.get_dir', lambda: str(tmp_path / 'hub'))
    monkeypatch.setenv('no_proxy', '127.0.0.1')

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.requested_paths.append(self.path)
            self.send_response(404 if '/missing/' in self.path else 200)
            self.send_header('Content-Length', len(MODEL_BYTES))
            self.end_headers()
            self.wfile.write(MODEL_BYTES[:100] if '/truncated/' in self.path else MODEL_BYTES)

    with HTTPServer(('127.0.0.1', 0), Handler) as server:
        server.requested_paths, server.url = [], f'http://127.0.0.1:{server.server_port}'
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    'name', [FILE_NAME, f'{FILE_NAME}?download=true', f'model.pth#sha256={SHA256}']
)
def test_download_is_cached_and_repeated_if_corrupt(server, name):
    path = locate_model(f'{server.url}/{name}')
    assert locate_model(f'{server.url}/{name}') == path and len(server.requested_paths) == 1
    path.write_bytes(b'corrupt')
    assert locate_model(f'{server.url}/{name}').read_bytes() == MODEL_BYTES


@pytest.mark.parametrize(
    ('name', 'message'),
    [
        ('model.pth', 'no hash to check'),
        ('m-00000000.pth', 'altered or corrupted'),
        (f'truncated/{FILE_NAME}', 'truncated response, 6900 bytes missing'),
        (f'missing/{FILE_NAME}', 'cannot download: Not Found'),
    ],
)
def test_failed_download_leaves_no_file(server, tmp_path, name, message):
    with pytest.raises(InputError, match=message):
        locate_model(f'{server.url}/{name}')
    assert not any(path.is_file() for path in tmp_path.rglob('*'))


def test_locate_model_resolves_zoo_names(server, tmp_path, monkeypatch):
    models = [
        {'Name': 'local', 'Weights': f'weights/{FILE_NAME}'},
        {'Name': 'remote', 'Weights': f'{server.url}/{FILE_NAME}', 'SHA256': SHA256},
        {
            'Name': 'mismatched',
            'Weights': f'{server.url}/{FILE_NAME}',
            'SHA256': SHA256[:8] + '0' * 56,
        },
        {'Name': 'untrained', 'Config': 'a.py'},
    ]
    (tmp_path / 'model-index.yml').write_text('Import: [metafile.yml]')
    (tmp_path / 'metafile.yml').write_text(yaml.safe_dump({'Models': models}))
    monkeypatch.setattr(model_zoo, 'PROJECT_ROOT', tmp_path)
    assert locate_model('local') == tmp_path / 'weights' / FILE_NAME
    assert locate_model('remote').read_bytes() == MODEL_BYTES
    for name, message in [
        ('mismatched', 'altered'),
        ('untrained', 'no weights for it; train a.py'),
        ('unknown', 'which has local, remote, mismatched$'),
        ('unknown.pth', 'no such file$'),
    ]:
        with pytest.raises(InputError, match=message):
            locate_model(name)


def test_zoo_entries_reference_existing_files(repository_root):
    entries = list(model_zoo.iter_zoo_entries())
    assert len({entry['Name'] for entry in entries}) == len(entries) > 0
    for entry in entries:
        assert (repository_root / entry['Config']).is_file()
        if weights := entry.get('Weights'):
            assert model_zoo.is_url(weights) or (repository_root / weights).is_file()
        else:
            assert 'Results' not in entry
