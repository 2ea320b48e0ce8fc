"""Draft heads and their checkpoint format."""
