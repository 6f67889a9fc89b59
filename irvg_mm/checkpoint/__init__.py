"""Checkpoints and published model files. They contain only data and never run code."""
