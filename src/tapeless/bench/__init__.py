"""Benchmarks: one runner and one result schema, and the cases of each part."""
