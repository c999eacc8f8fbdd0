"""Runs a graph: steps, nodes, threads and streams."""
