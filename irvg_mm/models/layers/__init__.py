"""Layers and tensor operations shared by the towers, necks and heads."""
