"""Trees, drafters and the decoding loop."""
