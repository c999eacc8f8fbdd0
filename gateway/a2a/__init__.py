"""Roles as A2A agents. A task is a view of runs, so there is nothing more to store."""
