# Defaults live in the dataclasses of schema.py. A head's class brings its own, and a recipe may change anything.
defaults:
  - head: eagle3
  - recipe: null
