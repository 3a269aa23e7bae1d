"""Files to columns: reading, splitting and fitted preprocessing."""
