"""An OpenAI-compatible server on the engine.

`app` reads a request, `prepare` makes its sequences, `worker` steps them on the engine's thread, and `replies` turns
their tokens into JSON. `recorder` keeps finished conversations as a data store.
"""
