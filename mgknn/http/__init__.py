"""The HTTP service, which speaks the core of Qdrant's REST interface."""
