"""Workflows on a fleet. This is the only part of `workflows` that loads the bus."""
