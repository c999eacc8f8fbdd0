"""`covey up --reload`: rolls each role whose code or settings have changed on disk."""

import asyncio
import contextlib
import importlib.util
import os
import time
from collections.abc import AsyncIterator
from pathlib import Path

from msgspec.structs import replace

from covey.protocol import ConfigError, CoveyError
from covey.runtime.launcher.config import FleetConfig, FleetFile, RoleConfig
from covey.runtime.launcher.inspection import inspect
from covey.runtime.launcher.launcher import Launcher
from covey.runtime.membership.scaling import READY_WITHIN

_LOOK_EVERY = 0.25
_NOT_RELOADED = (
    "A new or removed role, or a change outside [agents], is not reloaded. "
    "To apply it, stop with Ctrl-C and run `covey up` again."
)

Stamp = tuple[int, int, int] | None


def _stamp(file: Path) -> Stamp:
    try:
        status = file.stat()
    except OSError:
        return None
    return status.st_ctime_ns, status.st_mtime_ns, status.st_size


@contextlib.asynccontextmanager
async def with_reload(
    running: contextlib.AbstractAsyncContextManager[Launcher],
) -> AsyncIterator[Launcher]:
    began = time.time_ns()
    async with running as launcher:
        assert launcher.file
        with contextlib.ExitStack() as exits:
            for role in launcher.config.agents:
                reloader = RoleReloader(launcher, launcher.file, role, began)
                exits.callback(launcher.node.services.start(reloader.run))
            checker = FleetFileWatcher(launcher, launcher.file)
            exits.callback(launcher.node.services.start(checker.run))
            yield launcher


class _Files:
    """Files, each with its stamp as of the last look. They are few, so they are polled."""

    def __init__(self, since: int) -> None:
        self._stamps: dict[Path, Stamp] = {}
        self._looked = since

    def add(self, files: set[Path]) -> None:
        """A file that was written since the last change was reported counts as changed."""
        for file in files - self._stamps.keys():
            stamp = _stamp(file)
            self._stamps[file] = None if stamp and stamp[0] > self._looked else stamp

    async def changed(self) -> set[Path]:
        """Wait until some have changed and come to rest, since editors save in several steps."""
        found: set[Path] = set()
        while True:
            await asyncio.sleep(_LOOK_EVERY)
            looked, now = time.time_ns(), {file: _stamp(file) for file in self._stamps}
            moved = {file for file, stamp in now.items() if stamp != self._stamps[file]}
            self._stamps = now
            if found and not moved:
                self._looked = looked
                return found
            found |= moved


class RoleReloader:
    def __init__(self, launcher: Launcher, file: Path, role: str, began: int) -> None:
        self._launcher, self._file, self._role = launcher, file, role
        self._files = _Files(began)

    async def run(self) -> None:
        launcher, role = self._launcher, self._role
        settings = launcher.config.agents[role]
        self._files.add({self._file})
        await self._problem(settings)
        while True:
            changed = await self._files.changed() - {self._file}
            before, settings = settings, self._settings_on_disk() or settings
            if not changed and settings == before:
                continue
            for file in changed:
                _forget_bytecode(file)
            if settings.preload:
                launcher.templates.renew(settings)
            problem = await self._problem(settings) or await self._roll()
            if problem:
                launcher.say("covey", f"{role} was not reloaded, and its replicas go on serving")
            for line in problem.splitlines() or [f"reloaded {role}"]:
                launcher.say("covey", line)

    def _settings_on_disk(self) -> RoleConfig | None:
        try:
            return FleetFile(self._file).read().agents.get(self._role)
        except ConfigError:  # The FleetFileWatcher reports it, once for all roles.
            return None

    async def _problem(self, settings: RoleConfig) -> str:
        """Try the role alone, which also shows which files are its own."""
        launcher, role = self._launcher, self._role
        try:
            async with asyncio.timeout(READY_WITHIN):
                report = (await inspect(launcher.templates, {role: settings}))[role]
        except TimeoutError:
            return f"Its code did not load within {READY_WITHIN:g} s."
        files = {Path(os.fsdecode(file)) for file in report.files}
        if report.problem:
            # These may have failed before they were loaded, or may have yet to be written.
            named = [settings.run.partition(":")[0], *settings.preload, *report.missing]
            files |= set(map(self._expected, named))
        self._files.add(files)
        return report.problem

    def _expected(self, module: str) -> Path:
        return self._launcher.folder / f"{module.replace('.', '/')}.py"

    async def _roll(self) -> str:
        try:
            await self._launcher.scaler.roll(self._role)
        except CoveyError as error:
            return str(error)
        return ""


class FleetFileWatcher:
    """Reports mistakes in the fleet file, and changes that no roll can bring about."""

    def __init__(self, launcher: Launcher, file: Path) -> None:
        self._say, self._file = launcher.say, file

    async def run(self) -> None:
        files = _Files(time.time_ns())
        files.add({self._file})
        first: tuple[FleetConfig, set[str]] | None = None
        while True:
            try:
                config = FleetFile(self._file).read()
            except ConfigError as error:
                self._say("covey", str(error))
            else:
                outline = replace(config, agents={}), set(config.agents)
                if (first := first or outline) != outline:
                    self._say("covey", _NOT_RELOADED)
            await files.changed()


def _forget_bytecode(file: Path) -> None:
    """Python would trust it after an edit that kept the file's size, within the same second."""
    with contextlib.suppress(OSError):
        cached = Path(importlib.util.cache_from_source(str(file)))
        for stale in cached.parent.glob(f"{file.stem}.*.pyc"):
            stale.unlink()
