"""Collates: how the rows of a batch become tensors."""
