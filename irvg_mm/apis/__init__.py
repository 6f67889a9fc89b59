"""High-level Python API: configs, training, fine-tuning, inference, export and publishing."""

import irvg_mm.compat  # noqa: F401
