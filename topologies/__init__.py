"""Members in, routes out. No I/O."""
