"""Benchmarks of durable tasks."""
