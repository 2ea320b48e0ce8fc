"""`draftsmith doctor`: what this machine has, whether each fast path is right on it, and how fast it is."""
