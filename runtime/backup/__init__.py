"""A fleet's data as one file, and back."""

from covey.runtime.backup.archive import BackupError, Manifest
from covey.runtime.backup.reach import backup, restore

__all__ = ["BackupError", "Manifest", "backup", "restore"]
