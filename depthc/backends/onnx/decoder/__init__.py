"""Lowers a language model: one graph that serves both the prompt and every later step."""
