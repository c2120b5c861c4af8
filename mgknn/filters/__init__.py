"""Which rows a search may return: a tree of conditions, and the forms that users give it in."""
