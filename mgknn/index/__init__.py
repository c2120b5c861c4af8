"""`Index`: building, searching, saving and publishing it, in this process or on a cluster."""

from mgknn.index.index import Index

__all__ = ["Index"]
