"""The asking side: calls, streams, maps, gathers and broadcasts."""
