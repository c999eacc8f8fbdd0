"""Debates among voters: accuracy against cost, by topology."""
