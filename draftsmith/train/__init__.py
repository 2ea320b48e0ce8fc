"""One trainer for every head."""
