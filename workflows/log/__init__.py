"""Threads as append-only logs: their records, who may write them, and reading them back."""
