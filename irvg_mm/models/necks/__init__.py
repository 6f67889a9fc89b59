"""Modules between the towers and the heads."""
