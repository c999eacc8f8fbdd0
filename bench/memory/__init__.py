"""Benchmarks of graph memory."""
