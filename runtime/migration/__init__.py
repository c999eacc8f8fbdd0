"""Brings what an earlier release stored up to this release's format."""

from covey.runtime.migration.migrator import migrate

__all__ = ["migrate"]
