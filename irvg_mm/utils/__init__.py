"""File, box, color and video utilities that do not depend on PyTorch."""
