"""The optional CPU kernel."""
