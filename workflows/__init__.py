"""State graphs, task DAGs and vertex programs."""
