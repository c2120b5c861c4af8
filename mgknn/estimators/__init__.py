"""The scikit-learn contract, and voting, over any index."""
