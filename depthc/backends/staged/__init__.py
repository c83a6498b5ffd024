"""Cuts a Program into branch-free stages, for engines on which a branch is dear."""
