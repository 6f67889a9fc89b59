"""End-to-end tests of `irvg app` in Chromium."""

import io
import re
from contextlib import ExitStack
from threading import Event

import pytest
from PIL import Image
from playwright.sync_api import expect

from irvg_mm import GroundingInferencer
from irvg_mm.serving import create_listener

app = pytest.importorskip('irvg_mm.serving.app')
Context = pytest.importorskip('gradio.context').Context
pytestmark = pytest.mark.filterwarnings('ignore:::gradio.queueing', 'ignore:::gradio.utils')
DROP_FILE_JS = """(target, [name, type, bytes]) => {
  const dataTransfer = new DataTransfer();
  dataTransfer.items.add(new File([new Uint8Array(bytes)], name, {type}));
  target.dispatchEvent(new DragEvent('drop', {dataTransfer, bubbles: true, cancelable: true}));
}"""
# Returns the WCAG contrast ratio of each visible text of the page.
CONTRAST_RATIOS_JS = """(root) => {
  const parseColor = (color) => color.match(/[\\d.]+/g).map(Number);
  const getLuminance = (color) => [0.2126, 0.7152, 0.0722].reduce((sum, weight, index) => {
    const value = parseColor(color)[index] / 255;
    return sum + weight * (value <= 0.04045 ? value / 12.92 : ((value + 0.055) / 1.055) ** 2.4);
  }, 0.05);
  const getBackground = (element) => {
    const color = getComputedStyle(element).backgroundColor;
    return parseColor(color)[3] === 0 ? getBackground(element.parentElement) : color;
  };
  const hasText = (node) => node.nodeType === Node.TEXT_NODE && node.data.trim();
  return [...root.querySelectorAll('*')]
    .filter((element) => element.checkVisibility({opacityProperty: true}))
    .filter((element) => [...element.childNodes].some(hasText))
    .map((element) => {
      const {color} = getComputedStyle(element);
      const ratio = getLuminance(color) / getLuminance(getBackground(element));
      return [element.textContent.trim(), Math.max(ratio, 1 / ratio)];
    });
}"""


@pytest.fixture(scope='module')
def inferencer(checkpoint):
    inferencer = GroundingInferencer(checkpoint)
    inferencer.model.trained_on_absent.fill_(1)
    inferencer.model.presence_threshold = 0.7816788
    return inferencer


@pytest.fixture(scope='module')
def restart_app(inferencer):
    """A function that starts or restarts the app on one port, and returns its URL."""
    with create_listener('127.0.0.1', 0) as listener:
        port = listener.getsockname()[1]
    with ExitStack() as stack:

        def restart():
            stack.close()
            Context.id = 0  # A new process numbers its components from the start.
            return stack.enter_context(app.launch_app(inferencer, '127.0.0.1', port))

        yield restart


@pytest.fixture(scope='module')
def browser_page(browser, restart_app):
    permissions = ['clipboard-read', 'clipboard-write']
    with browser.new_context(has_touch=True, permissions=permissions) as context:
        page = context.new_page()
        page.goto(restart_app())
        yield page


@pytest.fixture
def page(browser_page):
    """The app, showing the results of its example."""
    browser_page.set_viewport_size({'width': 1280, 'height': 800})
    example = ['the yellow triangle', 'the green square', 'the red triangle']
    if browser_page.locator('#results h2').all_inner_texts() != example:
        browser_page.get_by_text('Try an example').click()
    expect(browser_page.locator('#results h2')).to_have_text(example)
    return browser_page


def submit_text(page, text):
    page.get_by_label('Expressions').fill(text)
    page.get_by_role('button', name='Find').click()


def encode_image(color, image_format='png'):
    file = io.BytesIO()
    Image.new('RGB', (90, 60), color).save(file, image_format)
    return file.getvalue()


def drop_image(page, color, image_format='png'):
    preview = page.locator('#image img')
    previous_uri = preview.get_attribute('src')
    data = list(encode_image(color, image_format))
    preview.evaluate(DROP_FILE_JS, [f'{color}.{image_format}', f'image/{image_format}', data])
    expect(preview).not_to_have_attribute('src', previous_uri)


@pytest.fixture
def model_gate(inferencer, monkeypatch):
    """An event that blocks the model until it is set. `started` is set by the first request."""
    run_requests, model_gate = inferencer.run_requests, Event()
    model_gate.started = Event()

    def run_when_set(*arguments):
        model_gate.started.set()
        model_gate.wait(30)
        return run_requests(*arguments)

    monkeypatch.setattr(inferencer, 'run_requests', run_when_set)
    yield model_gate
    model_gate.set()


def test_threshold_field_starts_rounded_and_is_restored_when_emptied(page, capfd):
    field = page.locator('#threshold [type=number]')
    expect(field).to_have_value('0.782')
    field.press('End')
    field.press('Backspace')
    field.clear()
    expect(page.locator('#results')).to_contain_text('must be a number from 0 to 1')
    page.get_by_role('button', name='Find').click()
    expect(page.locator('#results')).to_contain_text('(threshold 0.7816')
    expect(field).to_have_value('0.782')
    assert 'Traceback' not in capfd.readouterr().err


def test_stale_response_is_discarded(page, model_gate):
    submit_text(page, 'the old circle')
    assert model_gate.started.wait(30)
    drop_image(page, 'blue')
    expect(page.locator('#results article')).to_have_count(0)
    page.evaluate("""() => {
      window.renderedText = '';
      const results = document.querySelector('#results');
      new MutationObserver(() => renderedText += results.textContent)
        .observe(results, {subtree: true, childList: true, characterData: true}) }""")
    model_gate.set()
    page.wait_for_timeout(500)
    submit_text(page, 'the new circle')
    expect(page.locator('#results h2')).to_have_text('the new circle')
    assert 'the old circle' not in page.evaluate('renderedText')


def test_heatmaps_wrap_and_enlarge(page):
    page.get_by_label('Heatmaps').check()
    figures = page.locator('#results article').first.locator('figure')
    expect(figures).to_have_count(3)
    expect(figures.locator('.legend')).to_have_text(['low peak'] * 2)
    for width, row_count in (390, 3), (1280, 1):
        page.set_viewport_size({'width': width, 'height': 800})
        image_bounds = [figure.locator('img').bounding_box() for figure in figures.all()]
        assert len({bounds['y'] for bounds in image_bounds}) == row_count
        assert all(200 < bounds['width'] <= width - bounds['x'] for bounds in image_bounds)
        expect(figures.last.locator('figcaption')).to_have_css('font-size', '15px')
        figures.last.get_by_role('button').click()
        enlarged_width = page.locator('#enlarged img').bounding_box()['width']
        assert enlarged_width > 1.9 * image_bounds[-1]['width']
        expect(page.locator('html')).to_have_css('overflow', 'hidden')
        page.keyboard.press('Escape')
        expect(page.locator('#enlarged')).to_be_hidden()
    page.get_by_label('Heatmaps').uncheck()
    expect(figures).to_have_count(1)


def test_messages_and_results_scroll_into_view(page):
    for width in 390, 1280:
        page.set_viewport_size({'width': width, 'height': 500})
        submit_text(page, 'a circle\n' * 25)
        expect(page.locator('#results .message')).to_be_in_viewport(ratio=1)
        submit_text(page, 'a circle')
        expect(page.locator('#results figcaption')).to_be_in_viewport()


def test_displayed_score_is_consistent_with_presence(page):
    caption = page.locator('#results figcaption').first
    score = float(re.search(r'score ([\d.]+)', caption.inner_text())[1])
    for threshold in round(score - 0.001, 3), score, round(score + 0.001, 3):
        page.locator('#threshold [type=number]').fill(str(threshold))
        expect(caption).to_contain_text(f'(threshold {threshold})')
        caption_text = caption.inner_text()
        displayed_score = float(re.search(r'score ([\d.]+)', caption_text)[1])
        assert caption_text.startswith('present' if displayed_score >= threshold else 'not present')
    page.get_by_label('Reset to default value').click()
    expect(caption).to_contain_text('(threshold 0.7816')


def test_raised_threshold_is_given_as_reason(page):
    page.locator('#threshold [type=number]').fill('1')
    caption = page.locator('#results figcaption').first
    expect(caption).to_have_text(re.compile(r'not present: below the threshold.*threshold 1\)'))
    page.get_by_label('Reset to default value').click()
    expect(caption).to_contain_text('(threshold 0.7816')


def test_failed_image_selection_keeps_image_and_results(page):
    def get_state():
        return page.get_attribute('#image img', 'src'), page.inner_text('#results article')

    state, notice = get_state(), page.locator('#notice')
    with page.expect_file_chooser():
        page.get_by_role('button', name='Upload file').click()
    page.evaluate('navigator.clipboard.writeText("text")')
    page.get_by_role('button', name='Paste from clipboard').click()
    expect(notice).to_have_text('There is no image on the clipboard.')
    for name, media_type in ('notes.txt', 'text/plain'), ('notes.jpg', 'image/jpeg'):
        page.locator('#image img').evaluate(DROP_FILE_JS, [name, media_type, [97]])
        expect(notice).to_have_text(re.compile(f'^{name}: corrupt'))
        expect(notice).to_be_in_viewport()
    assert get_state() == state


def test_chosen_tiff_and_pasted_image_have_previews(page):
    with page.expect_file_chooser() as chooser:
        page.get_by_role('button', name='Upload file').click()
    tiff = {'name': 'a.tiff', 'mimeType': 'image/tiff', 'buffer': encode_image('red', 'tiff')}
    chooser.value.set_files(tiff)
    preview = page.locator('#image img')
    expect(preview).to_have_js_property('naturalWidth', 90)
    expect(page.locator('#results article')).to_have_count(0)
    page.evaluate("""() => navigator.clipboard.write([new ClipboardItem({'image/png':
      new OffscreenCanvas(40, 30).getContext('2d').canvas.convertToBlob()})])""")
    page.get_by_role('button', name='Paste from clipboard').click()
    expect(preview).to_have_js_property('naturalWidth', 40)


def test_progress_indicator_is_in_view_on_phone(page, model_gate):
    page.set_viewport_size({'width': 390, 'height': 500})
    submit_text(page, 'a circle')
    expect(page.locator('#results .progress-text')).to_be_in_viewport(ratio=1)
    expect(page.locator('#results [data-testid=status-tracker]')).to_have_css('opacity', '1')
    model_gate.set()
    expect(page.locator('#results h2')).to_have_text(['a circle'])


def test_model_exception_replaces_previous_results(page, inferencer, monkeypatch):
    monkeypatch.setattr(inferencer, 'run_requests', lambda *_: 1 / 0)
    submit_text(page, 'a circle')
    expect(page.locator('#results .message')).to_contain_text('The request failed')
    expect(page.locator('#results article')).to_have_count(0)


def test_touch_drag_keeps_slider_in_place(page, drag_by_touch):
    page.set_viewport_size({'width': 390, 'height': 500})
    slider = page.locator('#threshold [type=range]')
    slider.click(trial=True)  # Waits until the layout is stable after the resize.
    slider.evaluate('(slider) => slider.scrollIntoView({block: "center", behavior: "instant"})')
    slider.click(trial=True)
    bounds = slider.bounding_box()
    x, y = bounds['x'], bounds['y'] + bounds['height'] / 2
    drag_by_touch(page, (x + 0.77 * bounds['width'], y), (x - 10, y - 40))
    expect(page.locator('#results figcaption').first).to_contain_text('(threshold 0)')
    page.wait_for_timeout(200)
    assert slider.bounding_box() == bounds
    page.get_by_label('Reset to default value').click()
    expect(page.locator('#results figcaption').first).to_contain_text('(threshold 0.7816')


@pytest.mark.parametrize('is_dark', [True, False])
def test_text_contrast_meets_wcag(page, is_dark):
    page.add_style_tag(content='* { transition: none !important; }')
    page.evaluate('(isDark) => document.body.classList.toggle("dark", isDark)', is_dark)
    ratios = dict(page.locator('.gradio-container').evaluate(CONTRAST_RATIOS_JS))
    assert {'Find', 'The minimum score of a present target.'} < set(ratios)
    assert {text: ratio for text, ratio in ratios.items() if ratio < 4.5} == {}


def test_restarted_server_asks_for_image_again(page, restart_app, capfd):
    restart_app()
    submit_text(page, 'a circle')
    expect(page.locator('#results')).to_contain_text('Upload it again.')
    expect(page.locator('#results article')).to_have_count(0)
    drop_image(page, 'green')
    submit_text(page, 'a circle')
    expect(page.locator('#results h2')).to_have_text(['a circle'])
    assert 'Traceback' not in capfd.readouterr().err


def test_focus_is_visible_and_user_text_is_escaped(page):
    page.get_by_label('Reset to default value').press('Tab')
    slider = page.locator('#threshold [type=range]')
    expect(slider).to_be_focused()
    expect(slider).to_have_css('outline-style', 'solid')
    texts = ['左の犬', 'the red circle', '"><img src=x> ${window.ran=1} {{value}} circle']
    submit_text(page, '\n'.join(texts))
    expect(page.locator('#results h2')).to_have_text(texts)
    figures = page.locator('#results figure').all()
    for text, figure in zip(texts[1:], figures, strict=True):
        caption = figure.locator('figcaption').inner_text().replace('\n', '; ')
        expect(figure.locator('img')).to_have_attribute('alt', f'{text}: {caption}')
    assert page.evaluate('window.ran') is None
