"""Measure an exported head in the engine that will serve it, and say whether to use it there.

`measure.measure` carries out a `plan.Plan` and returns entries, which `advice` turns into words.
`recording` adds both to the results.
"""
