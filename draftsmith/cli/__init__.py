"""The command line: it parses, calls `Run` and prints."""
