"""Durable tasks. Records are the truth; tickets in a work queue only say where to look."""
