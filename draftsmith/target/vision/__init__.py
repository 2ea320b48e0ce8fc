"""Images in prompts, from a file to the rows of a forward pass.

`image` reads one, and `processor` turns it into placeholder tokens, of which the first carries it (`spans`).
When they are prefilled, `tower` makes their embeddings, and `batch` puts those in the pass.
"""
