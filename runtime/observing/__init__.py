"""What operators look at a fleet with, from outside: live snapshots and `covey doctor`."""
