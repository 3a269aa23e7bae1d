"""The table reader: a file or a frame becomes text cells in DuckDB, which are then parsed by their roles."""
