"""Seeing what a fleet does: metrics, health, envelopes, stacks, logs and traces."""
