"""Data files, metrics, the statistical test, the benchmark and the report."""
