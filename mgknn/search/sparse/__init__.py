"""The search of sparse rows, as far as it is the same on every device."""
