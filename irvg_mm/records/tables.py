"""Format metrics and comparisons as plain text, Markdown, CSV or LaTeX tables."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from tabulate import DataRow, TableFormat, tabulate

from irvg_mm.errors import InputError
from irvg_mm.records.metrics import METRICS, Metrics
from irvg_mm.utils.fileio import atomic_write
from irvg_mm.utils.spreadsheet import escape_cell, unescape_cell, write_spreadsheet
from irvg_mm.utils.text import escape_unprintable

if TYPE_CHECKING:  # Importing it loads NumPy and SciPy.
    from irvg_mm.records.comparing import Comparison, Contrast

_MARKDOWN_FORMAT = TableFormat(
    lineabove=None,
    linebelowheader=None,
    linebetweenrows=None,
    linebelow=None,
    headerrow=None,
    datarow=DataRow('| ', ' | ', ' |'),
    padding=0,
    with_header_hide=None,
)
# An underscore inside a word needs no escape.
_MARKDOWN_SPECIAL = re.compile(r'[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])')
_LATEX_ESCAPES = {
    '\\': r'\textbackslash{}',
    '~': r'\textasciitilde{}',
    '^': r'\textasciicircum{}',
    '<': r'\textless{}',
    '>': r'\textgreater{}',
    '|': r'\textbar{}',
    **{char: f'\\{char}' for char in '&%$#_{}'},
    # At the start of a row, these would be parsed as options of the preceding line break.
    **{char: f'{{{char}}}' for char in '[*'},
}


def format_table(
    headers: Sequence[str],
    rows: Iterable[Sequence[str]],
    *,
    markdown: bool = True,
    alignments: Sequence[str] | None = None,
) -> str:
    """Format a table of strings, without a trailing newline.

    Args:
        headers: The column titles. A plain text table may have none.
        rows: The cells. In Markdown, they must contain no unescaped "|" and no line break.
        markdown: Whether to write Markdown. Otherwise, write aligned plain text for a terminal.
        alignments: 'left' or 'right' for each plain text column. By default, the first column is
            left-aligned and the others are right-aligned.
    """
    if markdown:
        cells = [headers, ['-' * max(len(title), 3) for title in headers], *rows]
        return tabulate(cells, tablefmt=_MARKDOWN_FORMAT, stralign=None, disable_numparse=True)
    cells = [headers, *rows] if headers else list(rows)
    alignments = alignments or ['left', *['right'] * (len(cells[0]) - 1)]
    return tabulate(cells, tablefmt='plain', colalign=alignments, disable_numparse=True)


def format_metric(value: float | None) -> str:
    """Format a percentage with two decimals, or 'n/a' if `value` is None."""
    return 'n/a' if value is None else f'{value:.2f}'


def format_metrics(metrics: Metrics) -> str:
    """Format `metrics` with a row per metric, a column per test file, and a table per `by` key."""
    columns = group_metrics_by_file(metrics)
    intervals = metrics.get('intervals')
    rows = []
    for name in columns['all']:
        row = [name, *(format_metric(column.get(name)) for column in columns.values())]
        if intervals:
            interval = intervals.get(name)
            row.append('(95%: {:.1f} to {:.1f})'.format(*interval) if interval else '')
        rows.append([*row, METRICS.get(name, '')])
    headers = ['', *columns, *([''] if intervals else []), ''] if len(columns) > 1 else []
    breakdowns = (_format_breakdown(key, groups) for key, groups in metrics.get('by', {}).items())
    return '\n\n'.join([_format_annotated_table(headers, rows), *breakdowns])


def group_metrics_by_file(metrics: Metrics) -> dict[str, dict[str, float | None]]:
    """Group the `<file>/<metric>` keys of `metrics` by file. The pooled metrics go under 'all'."""
    scalars = {key: value for key, value in metrics.items() if not isinstance(value, Mapping)}
    prefixes = tuple(key.removesuffix('auroc') for key in scalars if key.endswith('/auroc'))
    columns = {
        prefix[:-1]: {k.removeprefix(prefix): v for k, v in scalars.items() if k.startswith(prefix)}
        for prefix in prefixes
    }
    return columns | {'all': {k: v for k, v in scalars.items() if not k.startswith(prefixes)}}


def format_comparison(comparison: 'Comparison') -> str:
    """Format `comparison` for a terminal: all metrics per run, then `r_mix` per `by` key."""
    tables = []
    baseline = escape_unprintable(comparison.baseline)
    for run, contrast in comparison.contrasts.items():
        headers = [baseline, escape_unprintable(run), 'difference', '95% interval', '']
        rows = [
            [name, *_format_difference(comparison, run, name), diff.conclusion if diff else '']
            for name, diff in contrast.differences.items()
        ]
        tables.append(
            f'{escape_unprintable(run)} against {baseline}, on {comparison.records:,} records: '
            f'{contrast.fixed:,} fixed, {contrast.broken:,} broken\n'
            + _format_annotated_table(['', *headers], rows)
        )
        for key, groups in comparison.by.items():
            rows = []
            for value, group in groups.items():
                counts = group.records, group.contrasts[run].fixed, group.contrasts[run].broken
                cells = [*(f'{n:,}' for n in counts), *_format_difference(group, run, 'r_mix')]
                summary = _summarize_contrast(group.contrasts[run])
                rows.append([escape_unprintable(value), *cells, summary])
            group_headers = [f'r_mix by {escape_unprintable(key)}', 'records', 'fixed', 'broken']
            tables.append(_format_annotated_table(group_headers + headers, rows))
    return '\n\n'.join(tables)


def check_table_path(path: str | Path) -> None:
    """Raise InputError unless `write_comparison` supports the suffix of `path`."""
    if Path(path).suffix.lower() not in ('.md', '.csv', '.tex'):
        raise InputError(f'{path}: the suffix of the table must be .md, .csv or .tex')


def write_comparison(path: str | Path, comparison: 'Comparison') -> None:
    """Write `comparison` atomically, in the format that the suffix of `path` names."""
    check_table_path(path)
    if (suffix := Path(path).suffix.lower()) == '.csv':
        headers, *rows = _build_export_rows(comparison, escape_cell)
        write_spreadsheet(path, map(unescape_cell, headers), rows)  # It escapes the headers itself.
    else:
        with atomic_write(path) as stream:
            stream.write((_format_markdown if suffix == '.md' else _format_latex)(comparison))


def _format_annotated_table(headers: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Format a plain text table with a label column, numeric columns and a comment column."""
    alignments = ['left', *['right'] * (len(rows[0]) - 2), 'left']
    return format_table(headers, rows, markdown=False, alignments=alignments)


def _format_breakdown(key: str, groups: Mapping[str, Metrics]) -> str:
    rows = []
    for value, metrics in groups.items():
        cells = [format_metric(metrics[name]) for name in METRICS]
        rows.append([escape_unprintable(value), f'{metrics["records"]:,}', *cells])
        intervals = [metrics.get('intervals', {}).get(name) for name in METRICS]
        if any(intervals):
            cells = ['{:.1f}-{:.1f}'.format(*bounds) if bounds else '' for bounds in intervals]
            rows.append(['', '95%:', *cells])
    return format_table([escape_unprintable(key), 'records', *METRICS], rows, markdown=False)


def _format_difference(comparison: 'Comparison', run: str, metric: str) -> list[str]:
    """Return four cells: the baseline's value, that of `run`, their difference and its interval."""
    cells = [format_metric(comparison.metrics[name][metric]) for name in (comparison.baseline, run)]
    if (diff := comparison.contrasts[run].differences[metric]) is None:
        return [*cells, 'n/a', 'n/a']
    interval = '{:+z.2f} to {:+z.2f}'.format(*diff.interval) if diff.interval else 'n/a'
    return [*cells, f'{diff.difference:+z.2f}', interval]


def _summarize_contrast(contrast: 'Contrast') -> str:
    """Return the conclusion for `r_mix`, and its component metrics that changed significantly."""
    conclusion = diff.conclusion if (diff := contrast.differences['r_mix']) else ''
    significant = [
        f'{name} {diff.difference:+.2f}'
        for name in ('acc', 'r_fad', 't_acc')
        if (diff := contrast.differences[name]) and diff.more_than_noise
    ]
    return conclusion + (f' (beyond noise: {", ".join(significant)})' if significant else '')


def _build_export_rows(comparison: 'Comparison', escape: Callable[[str], str]) -> list[list[str]]:
    """Return the header and a row per group, run and defined metric. Text cells are escaped."""
    groups = {'all': comparison}
    for key, groups_by_value in comparison.by.items():
        groups |= {f'{key}: {value}': group for value, group in groups_by_value.items()}
    # A single run gets no "run" column; its name is the header of the value column instead.
    has_run_column = len(comparison.contrasts) > 1
    value_header = 'value' if has_run_column else next(iter(comparison.contrasts))
    headers = ['group', 'records', 'run', 'metric', comparison.baseline, value_header]
    headers += ['difference', '95% low', '95% high', 'verdict', 'fixed', 'broken']
    rows = [[escape(escape_unprintable(header)) for header in headers]]
    for group_name, group in groups.items():
        for run, contrast in group.contrasts.items():
            group_cell, run_cell = (escape(escape_unprintable(text)) for text in (group_name, run))
            for metric, diff in contrast.differences.items():
                if diff is None:
                    continue
                values = (group.metrics[name][metric] for name in (group.baseline, run))
                numbers = (*values, diff.difference, *(diff.interval or (None, None)))
                counts = (contrast.fixed, contrast.broken) if metric == 'r_mix' else ('', '')
                rows.append(
                    [group_cell, str(group.records), run_cell, escape(metric)]
                    + ['' if number is None else f'{number:z.2f}' for number in numbers]
                    + [diff.conclusion, *map(str, counts)]
                )
    return rows if has_run_column else [row[:2] + row[3:] for row in rows]


def _format_markdown(comparison: 'Comparison') -> str:
    headers, *rows = _build_export_rows(comparison, lambda c: _MARKDOWN_SPECIAL.sub(r'\\\g<0>', c))
    return format_table(headers, rows) + '\n'


def _format_latex(comparison: 'Comparison') -> str:
    escapes = str.maketrans(_LATEX_ESCAPES)
    headers, *rows = _build_export_rows(comparison, lambda cell: cell.translate(escapes))
    column_spec = ('lrll' if len(comparison.contrasts) > 1 else 'lrl') + 'rrrrrlrr'
    rows = [[re.sub(r'^-(?=\d+\.\d\d$)', '$-$', cell) for cell in row] for row in rows]
    header, *body = (f'{" & ".join(row)} \\\\' for row in (headers, *rows))
    lines = [rf'\begin{{tabular}}{{{column_spec}}}', r'\hline', header, r'\hline', *body, r'\hline']
    return '\n'.join([*lines, r'\end{tabular}', ''])
