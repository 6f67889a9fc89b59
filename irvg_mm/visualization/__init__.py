"""Predictions as images, text, videos and an HTML report. Imports neither torch nor MMEngine."""

from irvg_mm.visualization.drawing import draw_prediction

__all__ = ['draw_prediction']
