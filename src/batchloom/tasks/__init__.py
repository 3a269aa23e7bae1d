"""Small reference models that the commands train."""
