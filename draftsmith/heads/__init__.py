"""Draft heads with their recipes, their folders and their adapters to other tools' formats."""
