"""Loaders: they follow a plan over columns or over a dataset."""
