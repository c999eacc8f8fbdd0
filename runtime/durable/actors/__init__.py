"""Actors: one durable state for each key, changed by one turn at a time."""
