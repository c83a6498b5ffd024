"""Tasks for language models, and their benchmark."""
