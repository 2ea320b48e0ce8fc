"""The runtimes: each runs one forward pass of the target over a cache of ours."""
