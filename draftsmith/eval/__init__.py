"""Benchmarks, tuning and reports."""
