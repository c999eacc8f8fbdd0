"""State graphs as data: schemas, nodes and edges, and what runs next. No I/O."""
