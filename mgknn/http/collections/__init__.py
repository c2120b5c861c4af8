"""Which collections there are, and the open index behind each."""
