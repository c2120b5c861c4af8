"""The writer of an index that changes. It runs in a worker, and is a caller of all the others."""
