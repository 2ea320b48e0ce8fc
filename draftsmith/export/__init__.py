"""Heads in the formats of serving engines."""
