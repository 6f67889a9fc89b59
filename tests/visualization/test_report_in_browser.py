"""End-to-end tests of the HTML report in Chromium."""

import io
import re
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from irvg_mm.records import Prediction, Record
from irvg_mm.records.comparing import compare
from irvg_mm.visualization.report import write_report

SMALL_BOX, LARGE_BOX = (20, 20, 40, 40), (100, 50, 160, 90)
HTML_INJECTION = '</script><!--<img src=x onerror="window.ran=1"> $title "&amp;'
NON_LATIN_TEXTS = ['左の犬' * 30, 'الكلب على اليسار', 'СОБАКА слева']
LONG_RUN_NAMES = [f'irvg_large_refcoco_seed{seed}_final' for seed in range(5)]
WORD_TEXTS = [
    'a car',
    'a carrot',
    'cargo',
    'a scar',
    "the car's door",
    'car 12',
    '左の犬',
    'c++ (é)',
]
TEXTS_BY_SCORE = [f'alarm {number}' for number in range(30)]


def make_pair(text, gt_boxes, box, score, image='blue.png', kind=None, **extra):
    record = Record(image, text, gt_boxes, kind=kind, extra=extra)
    return record, Prediction(image, text, score >= 0.5, score, box)


def make_grouped_runs():
    return {
        name: [
            make_pair('a', (), SMALL_BOX, float(index >= count), f'{index}.png', site='north')
            for index in range(40)
        ]
        for name, count in [('old', 20), ('new', 36)]
    }


@pytest.fixture(scope='module')
def report_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp('reports')
    Image.new('RGB', (200, 100), 'blue').save(directory / 'blue.png')
    (directory / 'corrupt.png').write_text('not an image')
    old = [
        make_pair(
            text,
            (),
            SMALL_BOX,
            0.6 + index / 100,
            kind=('noun', 'spatial')[index % 2],
            site=index % 3,
        )
        for index, text in enumerate(TEXTS_BY_SCORE)
    ]
    old += [
        make_pair('the rejected mug', (SMALL_BOX,), LARGE_BOX, 0.4),
        make_pair('the found mug', (SMALL_BOX,), SMALL_BOX, 0.6),
        make_pair('the missing image', (SMALL_BOX,), LARGE_BOX, 0.9, 'missing.png'),
        make_pair('the corrupt image', (SMALL_BOX,), LARGE_BOX, 0.8, 'corrupt.png'),
        make_pair(
            HTML_INJECTION,
            (),
            SMALL_BOX,
            0.7,
            kind=HTML_INJECTION,
            site=HTML_INJECTION,
            **{'__proto__': '', HTML_INJECTION: 1},
        ),
        *(make_pair(text, (SMALL_BOX,), SMALL_BOX, 0.9) for text in NON_LATIN_TEXTS),
    ]
    changes = {'the rejected mug': (True, 0.9, SMALL_BOX), 'the found mug': (True, 0.9, LARGE_BOX)}
    new = [
        (record, Prediction(record.image, record.text, *changes[record.text]))
        if record.text in changes
        else (record, replace(prediction))
        for record, prediction in old
    ]
    options = {
        'image_root': directory,
        'by': ['site'],
        'title': HTML_INJECTION,
        'notes': [HTML_INJECTION],
    }
    write_report(directory / 'single.html', {HTML_INJECTION: old}, **options)
    write_report(directory / 'comparison.html', {'old': old, 'new': new}, **options)
    runs = {name: (old, new)[index % 2] for index, name in enumerate(LONG_RUN_NAMES)}
    write_report(directory / 'five.html', runs, image_root=directory, by=['site'])
    words = [make_pair(text, (), SMALL_BOX, 0.9) for text in WORD_TEXTS]
    write_report(directory / 'words.html', {'model': words}, image_root=directory)
    write_report(directory / 'groups.html', make_grouped_runs(), by=['site'])
    curve = [make_pair('a', (SMALL_BOX,), SMALL_BOX, score) for score in (0.9, 0.35)]
    curve += [make_pair('a', (), SMALL_BOX, score) for score in (0.65, 0.05)]
    write_report(directory / 'curve.html', {'model': curve})
    return directory


@pytest.fixture(scope='module')
def browser_page(browser):
    with browser.new_context(offline=True, has_touch=True) as context:
        yield context.new_page()


@pytest.fixture
def open_report(browser_page, report_directory):
    """Open a report. Any other network request or any console message fails the test."""
    requests, console_messages, opened_urls = [], [], []
    listeners = {
        'request': lambda request: requests.append(request.url.partition('#')[0]),
        'console': lambda message: console_messages.append(message.text),
        'pageerror': lambda error: console_messages.append(error.message),
    }
    for event, listener in listeners.items():
        browser_page.on(event, listener)

    def open_file(name, width=1280):
        opened_urls.append((report_directory / f'{name}.html').as_uri())
        browser_page.goto('about:blank')
        browser_page.set_viewport_size({'width': width, 'height': 800})
        browser_page.goto(opened_urls[-1])
        return browser_page

    yield open_file
    for event, listener in listeners.items():
        browser_page.remove_listener(event, listener)
    assert (set(requests), console_messages) == (set(opened_urls), [])


def get_card_texts(page):
    return page.locator('#cards h3').all_text_contents()


def test_count_link_filters_cases_by_descending_severity(open_report):
    page = open_report('single')
    page.locator('tr', has_text='False alarm accepted').get_by_role('link', name='31').click()
    assert get_card_texts(page)[:3] == ['alarm 29', 'alarm 28', 'alarm 27']
    assert page.text_content('#status').startswith("31 of this file's 38 cases match")
    assert len(get_card_texts(page)) == 24
    page.click('#more')
    assert len(get_card_texts(page)) == 31 and page.is_hidden('#more')
    page.locator('tr', has_text='spatial').get_by_role('link').click()
    assert get_card_texts(page) == TEXTS_BY_SCORE[::-2]
    page.get_by_label('By site').get_by_role('link', name='2', exact=True).click()
    assert get_card_texts(page) == TEXTS_BY_SCORE[::-3]


def test_filters_combine(open_report):
    page = open_report('single')
    page.select_option('#outcome', label='False alarm accepted')
    page.select_option('#key', label='site')
    page.select_option('#value', label='0')
    page.fill('#word', '27 ALARM')
    assert get_card_texts(page) == ['alarm 27']
    page.select_option('#outcome', label='Target rejected')
    assert get_card_texts(page) == []
    page.click('#clear')
    page.fill('#word', 'собака')
    assert get_card_texts(page) == [NON_LATIN_TEXTS[2]]


def test_word_filter_matches_whole_words(open_report):
    page = open_report('words')
    for word, expected in {
        'CAR': ['a car', "the car's door", 'car 12'],
        '1': [],
        '犬': ['左の犬'],
        'c++ (é)': ['c++ (é)'],
    }.items():
        page.fill('#word', word)
        assert get_card_texts(page) == expected


def test_filters_survive_reload_and_history_navigation(open_report):
    page = open_report('single')
    page.get_by_label('By site').get_by_role('link', name='2', exact=True).click()
    page.select_option('#outcome', label='False alarm accepted')
    page.fill('#word', '29')

    def assert_filters_are_applied():
        assert get_card_texts(page) == ['alarm 29']
        values = [page.input_value(f'#{name}') for name in ('outcome', 'key', 'value', 'word')]
        assert values == ['0:FALSE_ALARM_ACCEPTED', '=site', '=2', '29']

    page.reload()
    assert_filters_are_applied()
    page.goto('about:blank')
    page.go_back()
    assert_filters_are_applied()
    page.get_by_role('link', name='Go to the cases').click()
    assert_filters_are_applied()
    page.locator('tr', has_text='Target rejected').get_by_role('link').click()
    assert get_card_texts(page) == ['the rejected mug']
    page.go_back()
    assert_filters_are_applied()


def get_curve_positions(page):
    """Return the viewport coordinates of the curve's points."""
    page.locator('#curve').scroll_into_view_if_needed()
    return page.locator('polyline').evaluate("""(line) => Array.from(line.points, (point) => {
      const {x, y} = point.matrixTransform(line.getScreenCTM());
      return [x, y];
    })""")


CURVE_READOUTS = [
    'threshold 0\nt_acc 100.00, r_fad 0.00, r_mix 50.00',
    'threshold 0.2\nt_acc 100.00, r_fad 50.00, r_mix 75.00',
    'threshold 0.5\nt_acc 50.00, r_fad 50.00, r_mix 50.00',
    'threshold 0.8\nt_acc 50.00, r_fad 100.00, r_mix 75.00',
    'threshold 1\nt_acc 0.00, r_fad 100.00, r_mix 50.00',
]


def test_curve_previews_on_hover_and_selects_on_drag(open_report):
    page = open_report('curve')
    positions = get_curve_positions(page)
    page.mouse.move(*positions[1])
    assert page.text_content('output') == CURVE_READOUTS[1]
    page.mouse.move(0, 0)
    assert page.text_content('output') == CURVE_READOUTS[2]
    page.mouse.move(*positions[0])
    page.mouse.down()
    page.mouse.move(*positions[3])
    page.mouse.up()
    page.mouse.move(0, 0)
    assert page.text_content('output') == CURVE_READOUTS[3]


def test_curve_follows_touch_without_scrolling(open_report, drag_by_touch):
    page = open_report('curve', 390)
    positions, scroll_offset = get_curve_positions(page), page.evaluate('scrollY')
    page.touchscreen.tap(*positions[1])
    assert page.text_content('output') == CURVE_READOUTS[1]
    drag_by_touch(page, positions[0], positions[3])
    assert page.text_content('output') == CURVE_READOUTS[3]
    assert page.evaluate('scrollY') == scroll_offset


def test_curve_is_keyboard_accessible(open_report):
    page = open_report('curve')
    for key, index in ('ArrowRight', 3), ('Home', 0), ('End', 4):
        page.get_by_label('Threshold of model').press(key)
        assert page.text_content('output') == CURVE_READOUTS[index]


def test_breakdown_of_comparison_shows_paired_difference(open_report):
    row = open_report('groups').get_by_label('By site').locator('tr', has_text='new')
    contrast = compare(make_grouped_runs(), 'site').by['site']['north'].contrasts['new']
    interval = '{:+.2f} to {:+.2f}'.format(*contrast.differences['r_mix'].interval)
    assert '16 fixed, 0 broken' in row.inner_text()
    difference = row.locator('[data-label=r_mix] .difference').inner_text()
    assert re.split(r'\n+', difference) == ['+40.00', interval, 'better, more than noise']


@pytest.mark.parametrize('width', [390, 1280])
def test_tables_of_five_long_run_names_are_readable(open_report, width):
    page = open_report('five', width)
    tables = page.locator('.scrollable')
    assert tables.evaluate_all('(all) => all.every((e) => e.scrollWidth <= e.clientWidth)')
    line_counts = page.locator('.run-name bdi').evaluate_all(
        '(all) => all.map((name) => name.getClientRects().length)'
    )
    assert max(line_counts) <= 2


def test_dialog_zooms_and_locks_page_scrolling(open_report):
    page = open_report('single', 390)
    thumbnail = page.locator('#cards img').first
    thumbnail.click()
    thumbnail_bounds = thumbnail.bounding_box()
    assert page.locator('dialog img').bounding_box()['width'] >= 2 * thumbnail_bounds['width']
    page.get_by_label('Zoom').press('End')
    assert page.locator('dialog img').bounding_box()['width'] > 7 * thumbnail_bounds['width']
    page.mouse.move(195, 5)
    page.mouse.wheel(0, 500)
    page.wait_for_timeout(200)
    assert thumbnail.bounding_box() == thumbnail_bounds


def test_report_is_keyboard_accessible(open_report):
    page = open_report('single')
    page.locator('tr', has_text='Target rejected').get_by_role('link').press('Enter')
    for _ in range(5):  # Outcome, key, word, the clear button, the image.
        page.keyboard.press('Tab')
    thumbnail_width = page.locator(':focus img').bounding_box()['width']
    page.keyboard.press('Enter')
    assert page.text_content('dialog h3') == 'the rejected mug'
    assert page.locator('dialog img').bounding_box()['width'] > 2 * thumbnail_width
    assert page.is_visible('dialog .legend')
    page.keyboard.press('Escape')
    assert page.is_hidden('dialog')
    assert page.get_attribute(':focus', 'aria-label') == 'Enlarge: the rejected mug'


def test_outlines_lie_outside_boxes_and_differ_in_style(open_report):
    page = open_report('single')
    page.fill('#word', 'rejected')
    image = page.locator('#cards .image')
    pixels = np.array(Image.open(io.BytesIO(image.screenshot())).convert('RGB')).astype(int)
    for box, offset, is_solid in [(SMALL_BOX, 3, True), (LARGE_BOX, 6, False)]:
        x1, y1, x2, y2 = (round(value * pixels.shape[1] / 200) for value in box)
        assert np.abs(pixels[y1 + 2 : y2 - 2, x1 + 2 : x2 - 2] - (0, 0, 255)).max() < 10
        is_bright = pixels[y1 - offset - 1 : y1 - offset + 3, x1:x2, 1].max(axis=0) > 100
        assert is_bright.any() and is_bright.all() == is_solid


def test_user_text_is_escaped_and_unreadable_image_shows_error(open_report):
    page = open_report('single')
    page.click('#more')
    assert {HTML_INJECTION, *NON_LATIN_TEXTS} < set(get_card_texts(page))
    assert page.title() == page.text_content('h1') == HTML_INJECTION
    assert page.evaluate('window.ran') is None
    assert page.locator('#cards h3:dir(rtl)').all_text_contents() == [NON_LATIN_TEXTS[1]]
    missing, corrupt = page.locator('#cards .image-error').all_text_contents()
    assert 'not found' in missing and 'corrupt' in corrupt
    assert page.evaluate('[...document.images].map(i => i.naturalWidth)') == [200] * 36
    page.get_by_label('By site').get_by_role('link', name='onerror').click()
    assert get_card_texts(page) == [HTML_INJECTION]


def test_comparison_sorts_changed_cases_first_and_aligns_runs(open_report):
    page = open_report('comparison')
    assert set(get_card_texts(page)[:2]) == {'the rejected mug', 'the found mug'}
    page.get_by_label('Changes').get_by_role('link').first.click()
    assert get_card_texts(page) == ['the rejected mug']
    old, new = page.locator('#cards figure').all()
    assert 'oldTarget rejected' in old.text_content()
    assert 'new (fixed)Target found' in new.text_content()
    assert old.bounding_box()['y'] == new.bounding_box()['y']
    page.select_option('#change', label='Broken: new')
    assert get_card_texts(page) == ['the found mug']


@pytest.mark.parametrize('name', ['single', 'comparison', 'five'])
def test_layout_fits_320_pixels_without_wrapping_numbers(open_report, name):
    page = open_report(name, 320)
    page.click('#more')
    assert page.evaluate('document.documentElement.scrollWidth') <= 320
    wrapped = page.evaluate(r"""() => {
        const main = document.querySelector('main');
        const walker = document.createTreeWalker(main, NodeFilter.SHOW_TEXT);
        const wrapped = [];
        for (let node; (node = walker.nextNode()); )
            for (const match of node.data.matchAll(/[-+]?\d[\d.,]*\d%?/g)) {
                const range = new Range();
                range.setStart(node, match.index);
                range.setEnd(node, match.index + match[0].length);
                if (new Set([...range.getClientRects()].map(r => r.top)).size > 1)
                    wrapped.push(match[0]);
            }
        return wrapped;
    }""")
    assert wrapped == []
    page.locator('#cards article').last.scroll_into_view_if_needed()
    assert page.locator('#cases .legend').bounding_box()['y'] == 0
