"""Hydra config groups. They install as `batchloom.conf`."""
