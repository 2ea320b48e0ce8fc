"""Prompts, the target's answers and their features."""
