"""`irvg benchmark`: times training and inference against unoptimized and third-party baselines."""

import irvg_mm.compat  # noqa: F401
