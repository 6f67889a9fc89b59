"""Prediction heads for boxes, presence scores, plurals, heatmaps and custom classes."""
