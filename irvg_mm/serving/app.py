"""The Gradio app of `irvg app`. Requires the `app` extra."""

import os
import re
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache, partial
from html import escape
from importlib.resources import files
from pathlib import Path
from typing import Any, override
from urllib.request import getproxies

import gradio as gr
import numpy as np
from fastapi import Depends, HTTPException, Request
from gradio.blocks import BlockFunction
from gradio.state_holder import SessionState
from PIL import Image

from irvg_mm.apis.inference_inputs import InferenceOptions, pair_inputs
from irvg_mm.apis.inference_results import PredictionLine
from irvg_mm.apis.inferencer import GroundingInferencer
from irvg_mm.errors import InputError, IrvgError
from irvg_mm.generation.shape_scenes import render_scene
from irvg_mm.records import Prediction
from irvg_mm.records.photos import decode_image
from irvg_mm.serving import (
    MAX_TEXT_COUNT,
    MAX_TOTAL_TEXT_LENGTH,
    MAX_UPLOAD_BYTES,
    MAX_UPLOAD_MEBIBYTES,
    format_url_host,
)
from irvg_mm.utils.boxes import Box
from irvg_mm.utils.text import is_blank
from irvg_mm.visualization.drawing import draw_overlays, encode_data_uri, encode_thumbnail
from irvg_mm.visualization.text import TRUNCATION_NOTE, format_absence, format_box, truncate_text

_THUMBNAIL_SIZE = 1024
_HEATMAP_SIZE = 640
_PREVIEW_SIZE = 512
_EXAMPLE_SIZE = 384
_EXAMPLE_TEXT = 'the yellow triangle\nthe green square\nthe red triangle'
_CLEANUP_INTERVAL_SECONDS = 600
_UPLOAD_LIFETIME_SECONDS = 3600
_EXPIRED_IMAGE_MESSAGE = 'The server no longer has this image. Upload it again.'
# Replaces `gr.Image`, which must be cleared to select another image and cannot preview a TIFF.
_IMAGE_PICKER_HTML = """<div class="preview">${value?.preview
  ? `<img src="${value.preview}" alt="The selected image">`
  : `Drop an image here (up to ${max_megabytes} MB)`}</div>
<input type="file" accept="image/*" hidden>
<button id="upload">Upload file</button> <button id="paste">Paste from clipboard</button>"""
_NOTICE_AND_DIALOG_HTML = """<p id="notice" role="alert"></p>
<dialog id="enlarged" closedby="any" aria-label="Enlarged image">
<form method="dialog"><button>Close</button></form><div></div></dialog>"""
# Only the browser knows which image is displayed when a response arrives.
_DISCARD_STALE_JS = "(image, result) => (image?.path ?? null) === result?.image ? result.html : ''"
_CLEAR_JS = "() => { document.querySelector('#notice').textContent = ''; return ''; }"
_SHOW_FAILURE_JS = """() => '<p class="message">The request failed; see the server log.</p>'"""
_SCROLL_TO_RESULTS_JS = """() => { setTimeout(() =>
  document.querySelector('#results :is(article, .message)')?.scrollIntoView({block: 'nearest'}), 50)
}"""


@contextmanager
def launch_app(inferencer: GroundingInferencer, host: str, port: int) -> Iterator[str]:
    """Serve the app from a thread on `host` and `port`, yield its URL, then delete all uploads."""
    # Gradio sends a request to itself at startup, which fails through a proxy.
    no_proxy = f'{host},localhost,{getproxies().get("no", "")}'
    with (
        tempfile.TemporaryDirectory(prefix='irvg-app-') as upload_directory,
        # Gradio serves this whole directory, and its default one is shared with other programs.
        _set_environment(GRADIO_TEMP_DIR=upload_directory, no_proxy=no_proxy),
    ):
        blocks = _build_blocks(inferencer, Path(upload_directory).resolve())
        try:
            yield _launch_blocks(blocks, host, port, upload_directory)
        finally:
            blocks.close(verbose=False)


@contextmanager
def _set_environment(**env_vars: str) -> Iterator[None]:
    previous = {name: os.environ[name] for name in env_vars if name in os.environ}
    os.environ.update(env_vars)
    try:
        yield
    finally:
        for name in env_vars:
            del os.environ[name]
        os.environ.update(previous)


def _launch_blocks(blocks: gr.Blocks, host: str, port: int, upload_directory: str) -> str:
    try:
        # Options are explicit, because Gradio reads omitted ones from GRADIO_* variables.
        _, url, _ = blocks.launch(
            server_name=format_url_host(host),
            server_port=port,
            share=False,
            allowed_paths=[upload_directory],
            max_file_size=MAX_UPLOAD_BYTES,
            app_kwargs={'dependencies': [Depends(_block_unsafe_routes)]},
            enable_monitoring=False,
            mcp_server=False,
            run_history=False,
            ssr_mode=False,
            footer_links=[],
            css=_read_asset('app.css'),
            prevent_thread_lock=True,
            quiet=True,
        )
    except OSError:
        raise InputError(f'cannot listen on {host}, port {port}; use another --port') from None
    return url


def _block_unsafe_routes(request: Request) -> None:
    """Reject Gradio's file routes when they proxy a URL, and its route that runs ffmpeg."""
    has_url = any('://' in str(value) for value in request.path_params.values())
    if has_url or request.scope['path'].endswith('/process_recording'):
        raise HTTPException(403, 'This app accepts uploaded images only.')


class _RawInputBlocks(gr.Blocks):
    """Passes inputs as raw JSON values.

    Gradio's preprocessing downloads any URL that a client marks as a file, and raises on an empty
    slider.
    """

    @override
    async def preprocess_data(
        self,
        block_fn: BlockFunction,
        inputs: list[object],
        state: SessionState | None,
        explicit_call: bool = False,
    ) -> list[object]:
        self.validate_inputs(block_fn, inputs)
        return inputs


def _build_blocks(inferencer: GroundingInferencer, upload_directory: Path) -> gr.Blocks:
    def load_image(path: object) -> dict[str, str]:
        """Return the image picker's value for the upload at `path`, or an `error`."""
        try:
            upload_path = _resolve_upload(upload_directory, path)
            pixels = decode_image(upload_path, _PREVIEW_SIZE).pixels
        except InputError as error:
            return {'error': _format_error(error, upload_directory)}
        return {'path': upload_path, 'preview': encode_thumbnail(pixels, _PREVIEW_SIZE)}

    def load_example() -> tuple[dict[str, str], str]:
        return load_image(str(example_path)), _EXAMPLE_TEXT

    example_path = upload_directory / 'example.png'
    scene = Image.fromarray(render_scene('test/000000.png')[..., ::-1])
    scene.resize((_EXAMPLE_SIZE, _EXAMPLE_SIZE)).save(example_path)
    model = inferencer.model
    cleanup = _CLEANUP_INTERVAL_SECONDS, _UPLOAD_LIFETIME_SECONDS
    with _RawInputBlocks(title='IR-VG', analytics_enabled=False, delete_cache=cleanup) as blocks:
        gr.Markdown('# IR-VG\nDescribe an object in an image, and get its box or "not present".')
        with gr.Row():
            with gr.Column(scale=2):
                # Gradio adds event methods at run time, so mypy cannot see them.
                example_button: Any = gr.Button('Try an example: generated shapes', size='md')
                image: Any = gr.HTML(
                    html_template=_IMAGE_PICKER_HTML,
                    js_on_load=_read_asset('app.js'),
                    server_functions=[load_image],
                    apply_default_css=False,
                    max_megabytes=MAX_UPLOAD_MEBIBYTES,
                    elem_id='image',
                )
                gr.HTML(html_template=_NOTICE_AND_DIALOG_HTML, apply_default_css=False)
                texts = gr.Textbox(
                    label='Expressions, one per line',
                    lines=3,
                    max_lines=8,
                    placeholder='the dog on the left',
                )
                threshold: Any = gr.Slider(
                    0,
                    1,
                    value=_round_threshold(model.presence_threshold),
                    step=0.001,
                    label='Threshold',
                    info='The minimum score of a present target.'
                    if model.judges_presence
                    else 'This model does not predict presence, and always returns a box.',
                    interactive=model.judges_presence,
                    elem_id='threshold',
                )
                heatmaps = gr.Checkbox(label='Heatmaps', visible=not inferencer.is_exported)
                find_button = gr.Button('Find', variant='primary')
            with gr.Column(scale=3):
                results = gr.HTML(
                    html_template='<div aria-live="polite">${value}</div>',
                    value='',
                    apply_default_css=False,
                    min_height=60,
                    elem_id='results',
                )
        response = gr.JSON(visible=False)
        request_options: dict[str, Any] = {
            'fn': partial(_handle_request, inferencer, upload_directory),
            'inputs': [image, texts, threshold, heatmaps],
            'outputs': response,
            'trigger_mode': 'always_last',
            'show_progress': 'minimal',
            'show_progress_on': results,
        }
        find_event = gr.on([find_button.click, texts.submit], api_name='find', **request_options)
        option_event = gr.on(
            [threshold.change, heatmaps.change], api_visibility='private', **request_options
        )
        example_event = example_button.click(
            load_example, None, [image, texts], api_visibility='private'
        ).then(api_visibility='private', **request_options)
        for event in find_event, option_event, example_event:
            event.failure(None, None, results, js=_SHOW_FAILURE_JS)
            render_event = event.success(None, [image, response], results, js=_DISCARD_STALE_JS)
            if event is not option_event:  # Scrolling would move the slider during a drag.
                render_event.then(None, js=_SCROLL_TO_RESULTS_JS)
        image.change(None, None, results, js=_CLEAR_JS)
    return blocks


def _read_asset(name: str) -> str:
    return files(__package__).joinpath(name).read_text(encoding='utf-8')


def _round_threshold(threshold: float) -> float:
    """Round to the slider's step, unless the result would accept or reject everything."""
    return rounded if 0 < (rounded := round(threshold, 3)) < 1 else threshold


def _resolve_upload(upload_directory: Path, path: object) -> str:
    """Return `path` if it is a file in `upload_directory`. A restart or expiry deletes uploads."""
    if not isinstance(path, str) or not os.path.isfile(path):  # noqa: PTH113 (never raises)
        raise InputError(_EXPIRED_IMAGE_MESSAGE)
    if not Path(path).resolve().is_relative_to(upload_directory):
        raise InputError(_EXPIRED_IMAGE_MESSAGE)
    return path


def _format_error(error: IrvgError, upload_directory: Path) -> str:
    """Return the message of `error`, with the path of an upload reduced to its file name."""
    return re.sub(rf'{re.escape(str(upload_directory))}[/\\]\w+[/\\]', '', str(error))


def _handle_request(
    inferencer: GroundingInferencer,
    upload_directory: Path,
    image: object,
    text: object,
    threshold: object,
    heatmaps: object,
) -> dict[str, str | None]:
    """Return the HTML of the results or of an error, and the path of the `image` it is for."""
    if not isinstance(image, dict) or not isinstance(path := image.get('path'), str):
        return {'image': None, 'html': _render_message('Drop an image first.')}
    try:
        upload_path = _resolve_upload(upload_directory, path)
        texts = _parse_expressions(str(text or ''))
        html = _render_results(inferencer, upload_path, texts, threshold, bool(heatmaps))
    except IrvgError as error:
        html = _render_message(_format_error(error, upload_directory))
    return {'image': path, 'html': html}


def _parse_expressions(text: str) -> list[str]:
    if len(text) > MAX_TOTAL_TEXT_LENGTH:
        raise InputError(f'The text exceeds {MAX_TOTAL_TEXT_LENGTH:,} characters.')
    texts = [line.strip() for line in text.splitlines() if not is_blank(line)]
    if not 1 <= len(texts) <= MAX_TEXT_COUNT:
        raise InputError(f'Type 1 to {MAX_TEXT_COUNT} expressions, one per line.')
    return texts


def _render_results(
    inferencer: GroundingInferencer, path: str, texts: list[str], threshold: object, heatmaps: bool
) -> str:
    if not isinstance(threshold, int | float) or not 0 <= threshold <= 1:
        raise InputError('The threshold must be a number from 0 to 1.')
    # The slider's default is rounded. Restore the exact threshold, to match `irvg predict`.
    if threshold == _round_threshold(inferencer.model.presence_threshold):
        threshold = inferencer.model.presence_threshold
    image = decode_image(path, _THUMBNAIL_SIZE)
    uri, size = encode_thumbnail(image.pixels, _THUMBNAIL_SIZE), (image.width, image.height)
    options = InferenceOptions(
        threshold=threshold,
        heatmaps=heatmaps,
        return_visualizations=heatmaps,
        max_visualization_size=_HEATMAP_SIZE,
    )
    cards = []
    for result in inferencer.run_requests(pair_inputs(path, texts).requests, options):
        panels = result.visualization.info['panels'] if result.visualization else {}
        cards.append(_render_card(result.line, uri, size, panels, threshold))
    return ''.join(cards)


def _render_message(text: str) -> str:
    return f'<p class="message">{escape(text)}</p>'


def _render_card(
    line: PredictionLine,
    image_uri: str,
    image_size: tuple[int, int],
    panels: Mapping[str, Image.Image],
    threshold: float,
) -> str:
    """Render one prediction. Captions are HTML text, so the browser's fonts cover any script."""
    text = line['text']
    heading = f'<h2><bdi>{escape(truncate_text(text))}</bdi></h2>'
    if 'error' in line:
        return f'<article>{heading}{_render_message(line["error"])}</article>'
    prediction = Prediction.from_json(line)
    caption = _format_caption(prediction, threshold)
    figures = _render_figure(image_uri, image_size, text, caption, prediction.boxes)
    for label, panel in panels.items():
        uri = encode_data_uri(panel, quality=80)
        figures += _render_figure(uri, image_size, text, [label], legend=_render_heatmap_legend())
    return f'<article>{heading}<div class="figures">{figures}</div></article>'


@cache
def _render_heatmap_legend() -> str:
    """Render the color scale, by drawing a ramp as a heatmap over a gray image."""
    ramp = np.linspace(0, 1, 256)[None]
    gray_image = np.full((*ramp.shape, 3), 128, np.uint8)
    uri = encode_data_uri(draw_overlays(gray_image, long_side=ramp.size, heatmap=ramp))
    return f'<span class="legend">low <i style="background-image:url({uri})"></i> peak</span>'


def _format_caption(prediction: Prediction, threshold: float) -> list[str]:
    result = 'present' if prediction.present else format_absence(prediction.unmatched)
    score = _format_score(prediction.score or 0, threshold)
    lines = [f'{result}, score {score} (threshold {threshold:.8g})']
    for number, box in enumerate(prediction.boxes, 1):
        label = f'box {number}:' if len(prediction.boxes) > 1 else 'box'
        lines.append(f'{label} {format_box(box)}')
    return [*lines, TRUNCATION_NOTE] if prediction.extra.get('truncated') else lines


def _format_score(score: float, threshold: float) -> str:
    """Use three decimals, or more if rounding would move `score` across `threshold`."""
    for decimals in range(3, 18):
        if (round(score, decimals) >= threshold) == (score >= threshold):
            return f'{score:.{decimals}f}'
    return str(score)


def _render_figure(
    uri: str,
    size: tuple[int, int],
    text: str,
    caption: list[str],
    boxes: tuple[Box, ...] = (),
    legend: str = '',
) -> str:
    width, height = size
    overlays = ''
    for number, (x1, y1, x2, y2) in enumerate(boxes, 1):
        fractions = y1 / height, 1 - x2 / width, 1 - y2 / height, x1 / width
        inset = ' '.join(f'{min(max(fraction, 0), 1):.2%}' for fraction in fractions)
        label = f'<b>{number}</b>' if len(boxes) > 1 else ''
        overlays += (
            f'<span class="predicted-box" aria-hidden="true" style="inset:{inset}">{label}</span>'
        )
    alt_text = escape(f'{text}: {"; ".join(caption)}')
    return (
        f'<figure><button title="Enlarge" style="--aspect-ratio:{width / height}">'
        f'<img src="{uri}" alt="{alt_text}">{overlays}</button>'
        f'<figcaption>{"<br>".join(map(escape, caption))}{legend}</figcaption></figure>'
    )
