"""Task DAGs: no barrier, typed data edges, branches, and tasks that add tasks."""
