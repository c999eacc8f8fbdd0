"""The clock, task groups, timers, counters and the blocking bridge."""
