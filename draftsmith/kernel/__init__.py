"""The optional CPU kernel, in C++: linear layers, Llama-style layers, drafting, and integer products for training."""
