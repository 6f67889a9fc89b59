"""Serve predictions over HTTP."""

import argparse
import os
import re
import socket
import sys
from importlib.util import find_spec
from ipaddress import ip_address

from irvg_mm.cli.common_options import (
    add_inferencer_arguments,
    check_model_arguments,
    load_inferencer,
)
from irvg_mm.errors import InputError
from irvg_mm.serving import create_listener, format_url_host

_TOKEN_VARIABLE = 'IRVG_TOKEN'
_GPU_BATCH_SIZE = 8


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `irvg serve`."""
    parser.add_argument(
        '--no-token',
        action='store_true',
        help=f'accept all clients; otherwise a non-loopback --host requires {_TOKEN_VARIABLE}',
    )
    parser.add_argument(
        '--queue-size',
        type=int,
        default=32,
        metavar='N',
        help='maximum number of concurrent requests; further ones get 503 (default: %(default)s)',
    )
    parser.add_argument(
        '--batch-size',
        type=int,
        metavar='N',
        help=f'maximum number of queued images per batch (default: CPU 1, GPU {_GPU_BATCH_SIZE})',
    )
    add_server_arguments(parser, default_port=8000)


def add_server_arguments(parser: argparse.ArgumentParser, default_port: int) -> None:
    """Add the address and model arguments that `irvg serve` and `irvg app` share."""
    parser.add_argument(
        '--host', default='127.0.0.1', help='address to listen on (default: %(default)s)'
    )
    parser.add_argument(
        '--port', type=int, default=default_port, help='0 for any free port (default: %(default)s)'
    )
    add_inferencer_arguments(parser)
    # Collected so that a model path without --model gets a specific error message.
    parser.add_argument('positionals', nargs='*', help=argparse.SUPPRESS)


def check_no_positionals(args: argparse.Namespace, command: str) -> None:
    """Raise InputError if the `command` was given positional arguments."""
    check_model_arguments(args, args.positionals)
    if unrecognized := ' '.join(args.positionals):
        raise InputError(f'unrecognized arguments: {unrecognized} (see irvg {command} --help)')


def run(args: argparse.Namespace) -> None:
    """Validate the arguments and bind the port before loading the model, then serve."""
    check_no_positionals(args, 'serve')
    for flag, size in (('--queue-size', args.queue_size), ('--batch-size', args.batch_size)):
        if size is not None and size < 1:
            raise InputError(f'{flag} must be at least 1, got {size}')
    if not all(map(find_spec, ('fastapi', 'python_multipart', 'uvicorn'))):
        raise InputError('irvg serve requires FastAPI and uvicorn: pip install ".[serve]"')
    with create_listener(args.host, args.port) as listener:
        # Nagle's algorithm would delay each response body by 40 ms.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        _run_server(args, listener)


def _read_token(args: argparse.Namespace, is_loopback: bool) -> str | None:
    token = None if args.no_token else os.environ.get(_TOKEN_VARIABLE, '').strip() or None
    if token and not re.fullmatch('[!-~]+', token):
        raise InputError(f'{_TOKEN_VARIABLE} must be printable ASCII, without spaces')
    if not (token or is_loopback or args.no_token):
        raise InputError(
            f'other machines can reach {args.host}, so set {_TOKEN_VARIABLE} to a secret that '
            'clients must send, or pass --no-token to accept all clients'
        )
    return token


def _run_server(args: argparse.Namespace, listener: socket.socket) -> None:
    address, port, *_ = listener.getsockname()
    is_loopback = ip_address(address).is_loopback
    token = _read_token(args, is_loopback)
    inferencer = load_inferencer(args)
    import uvicorn

    from irvg_mm.serving.server import create_server_app

    is_cpu = inferencer.model.data_preprocessor.device.type == 'cpu'
    app = create_server_app(
        inferencer,
        token=token,
        loopback_host=args.host if is_loopback else None,
        queue_size=args.queue_size,
        batch_size=args.batch_size or (1 if is_cpu else _GPU_BATCH_SIZE),
    )
    if not (token or is_loopback):
        print('note: there is no token; anyone who reaches the server can use it', file=sys.stderr)
    print(f'serving on http://{format_url_host(args.host)}:{port} (Ctrl-C stops it)', flush=True)
    # On SIGTERM or SIGINT, uvicorn completes the active requests and raises the signal again.
    config = uvicorn.Config(app, log_config=None, access_log=False, ws='none')
    uvicorn.Server(config).run([listener])
