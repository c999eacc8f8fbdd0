"""What workers count about actors."""

from covey.runtime.core.counters import Metric

LOADED = Metric.gauge("actors_loaded", "Actors that are in a replica's memory.")
LOADS = Metric.counter("actor_loads", "Times that an actor was read into memory.")
TURNS = Metric.counter("actor_turns", "Turns whose outcomes were committed.")
CONFLICTS = Metric.counter("actor_conflicts", "Commits that were fenced out, or left in doubt.")
SENDS = Metric.counter("actor_sends", "Tasks that were delivered from actors' outboxes.")
LATENESS = Metric.histogram("timer_lateness_seconds", "How long after its time a timer was fired.")
