"""Columns of rows: the tree walker, `Ragged`, gathers and the column store."""
