"""Drafters: each guesses the children of tree nodes."""
