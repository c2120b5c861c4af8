"""The routes, and what every request goes through."""
