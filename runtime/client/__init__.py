"""`Fleet`, the facade over the layers beneath it, and how a process joins a fleet."""
