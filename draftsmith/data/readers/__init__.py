"""From files, folders and data sets to conversations."""
