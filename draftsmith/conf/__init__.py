"""The settings: their schema, their defaults and how they are read."""
