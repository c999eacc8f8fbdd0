"""Durable work on a fleet: its speed beside Restate, and its cost at scale."""
