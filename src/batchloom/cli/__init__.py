"""The commands and their run folders."""
