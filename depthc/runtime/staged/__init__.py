"""Runs a staged artifact: branch-free stages on some engine, and one dispatcher on the host."""
