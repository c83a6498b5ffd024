"""Rewrites of a Program. Each returns a new one that shares the weights."""
