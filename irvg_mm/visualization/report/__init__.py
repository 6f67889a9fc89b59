"""A self-contained HTML report with metrics, an error analysis and browsable cases."""

from irvg_mm.visualization.report.writer import check_report_path, write_report

__all__ = ['check_report_path', 'write_report']
