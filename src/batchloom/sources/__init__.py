"""Sources: from files to splits of columns."""
