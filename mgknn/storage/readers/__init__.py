"""The data files that the command reads.

`listing` finds the files, and `formats` opens each as a `table.DataFile`: Arrow columns, in pieces
that any process can read. `dataset` chooses the vectors and ids among those, whatever the format.
"""
