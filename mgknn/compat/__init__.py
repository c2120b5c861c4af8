"""Other libraries' spellings of the estimators."""
