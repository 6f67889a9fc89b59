"""Serve a web page for trying a model: upload an image, type expressions and see the boxes."""

import argparse
import sys
import time
from importlib.util import find_spec

from irvg_mm.cli.common_options import load_inferencer
from irvg_mm.cli.serve import add_server_arguments, check_no_positionals
from irvg_mm.errors import InputError
from irvg_mm.serving import create_listener


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `irvg app`."""
    add_server_arguments(parser, default_port=7860)


def run(args: argparse.Namespace) -> None:
    """Validate the arguments and the port before loading the model, then serve until a signal."""
    check_no_positionals(args, 'app')
    if find_spec('gradio') is None:
        raise InputError('irvg app requires Gradio: pip install ".[app]"')
    with create_listener(args.host, args.port) as listener:  # Gradio binds its own socket.
        port = listener.getsockname()[1]
    inferencer = load_inferencer(args)
    from irvg_mm.serving.app import launch_app

    with launch_app(inferencer, args.host, port) as url:
        if args.host not in ('127.0.0.1', 'localhost', '::1'):
            print('note: there is no login; anyone who reaches the app can use it', file=sys.stderr)
        print(f'open {url} (Ctrl-C stops it)', flush=True)
        while True:
            time.sleep(60)  # `main` turns a signal into an exception, which deletes the uploads.
