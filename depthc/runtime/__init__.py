"""Runs artifacts. Imports no torch, and stays valid on Python 3.8, which edge boards ship."""
