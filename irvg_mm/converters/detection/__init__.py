"""Converters for detection formats, which have boxes but no expressions."""
