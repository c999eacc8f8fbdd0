"""Joins a running fleet as a client."""
