"""GGUF, the format in which llama.cpp keeps a model with its tokenizer."""
