"""Seeing what happens: counters, metrics and traces. docs/watching.md is the manual."""
