# Defaults live in the dataclasses. A head brings its own loss, and a recipe may change anything.
defaults:
  - head: eagle3
  - recipe: null
