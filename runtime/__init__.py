"""Agents, fleets and the launcher."""
