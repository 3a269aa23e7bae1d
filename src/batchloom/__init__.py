"""Fast, exact batching for tables, sequences and graphs."""
