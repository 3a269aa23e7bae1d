"""Strategies, plans and samplers. This floor sees one key per row, never the columns."""
