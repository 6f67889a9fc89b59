"""Conversion of dataloader batches to model inputs."""
