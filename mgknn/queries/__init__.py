"""Asking an index one question for many queries: at once, on the workers, or lazily."""

from mgknn.queries.outputs import Graph, Output, Ragged
from mgknn.queries.question import ITSELF, BadRows, Question
from mgknn.queries.radius import Radius

__all__ = ["ITSELF", "BadRows", "Graph", "Output", "Question", "Radius", "Ragged"]
