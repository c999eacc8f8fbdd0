"""Weighted voting among agents."""
