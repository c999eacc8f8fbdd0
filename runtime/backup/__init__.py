"""A fleet's data as one file, and back."""

from covey.runtime.backup.api import backup, restore
from covey.runtime.backup.records import BackupError, Manifest

__all__ = ["BackupError", "Manifest", "backup", "restore"]
