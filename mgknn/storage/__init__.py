"""Rows in files: the saved format of docs/format.md, and the data files that the command reads."""
