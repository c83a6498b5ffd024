"""Policies are data: which blocks run, behind which gates, with which weights."""
