"""`train` and `Budget` for language models, where a row is a window of running text."""
