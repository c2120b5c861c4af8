"""Reading, searching and writing points. All but `joining` runs in threads."""
