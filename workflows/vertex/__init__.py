"""Vertex programs: Pregel's supersteps, in one process or over a role's replicas."""
