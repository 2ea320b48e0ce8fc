"""The frozen model: features, tree verification and the cache."""
