"""Forks children from templates, so that they share the time and memory of their imports."""

import asyncio
import contextlib
import os
import select
import shutil
import signal
import socket
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import msgspec
import psutil

from covey.protocol import LaunchError
from covey.runtime.core.system import can_run
from covey.runtime.launcher.children import (
    UNKNOWN_STATUS,
    Child,
    GuardedGroup,
    ProcessGroup,
    describe_exit,
)
from covey.runtime.launcher.config import RoleConfig
from covey.runtime.launcher.forkserver import NUMBER, ForkRequest
from covey.runtime.launcher.loading import Source
from covey.runtime.launcher.preloading import Preload

# -P keeps the working folder off the import path; -u lets log lines through as they are written.
# Collections during imports would only leave holes in the pages that children share.
_ARGUMENTS = [
    "-P",
    "-u",
    "-c",
    "import gc; gc.disable(); from covey.runtime.launcher.forkserver import main; main()",
]


class TemplateFailed(LaunchError):
    """A template did not start. `setting` is the role's key that is most likely at fault."""

    def __init__(self, message: str, setting: str = "run") -> None:
        super().__init__(message)
        self.setting = setting


@dataclass(frozen=True)
class Recipe:
    """The settings that a template is made from. Roles with equal recipes share one."""

    python: str
    env: frozenset[tuple[str, str]]
    cwd: str
    preload: tuple[str, ...]

    @classmethod
    def of(cls, settings: RoleConfig) -> "Recipe":
        env = frozenset(settings.env.items())
        return cls(settings.python, env, settings.cwd, tuple(settings.preload))


class Templates:
    """A launcher's templates. Each is started when it is first needed, and again if it has died."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._group = folder, ProcessGroup()
        self._templates: dict[Recipe, _Template] = {}
        self._libraries: dict[Recipe, dict[str, None]] = {}

    def source(self, settings: RoleConfig) -> Source:
        # Another interpreter has libraries of its own, and may be unable to load this one's.
        inherited = [] if settings.python else map(Path, sys.path)
        paths = [self._folder, *inherited, self._cwd(settings)]
        return Source(
            settings.run, settings.options_of(""), [bytes(path.absolute()) for path in paths]
        )

    def share(self, settings: RoleConfig, libraries: Iterable[str]) -> None:
        """Have the role's template import these before it next forks."""
        self._libraries.setdefault(Recipe.of(settings), {}).update(dict.fromkeys(libraries))

    def renew(self, settings: RoleConfig) -> None:
        """Fork the role's later children from a new template, which imports what is on disk."""
        if template := self._templates.pop(Recipe.of(settings), None):
            template.retire()

    async def fork(
        self,
        settings: RoleConfig,
        module: str,
        group: ProcessGroup,
        on_line: Callable[[str], None],
        pass_fds: Sequence[int] = (),
    ) -> Child:
        """A child in `group` that runs `module.main(*pass_fds)`. Raises TemplateFailed."""
        recipe = Recipe.of(settings)
        while True:
            if recipe not in self._templates:
                self._templates[recipe] = self._start(settings)
            template, guard = self._templates[recipe], GuardedGroup()
            try:
                libraries = self._libraries.get(recipe, ())
                process = await template.fork(module, libraries, guard, pass_fds)
                return group.adopt(process, guard, on_line)
            except BaseException as error:
                guard.kill()
                if template.is_spent and self._templates.get(recipe) is template:
                    self.renew(settings)
                if not isinstance(error, ConnectionError):
                    raise
            if not template.has_forked:
                raise await template.failure(settings)

    def close(self) -> None:
        for template in self._templates.values():
            template.retire()
        self._templates.clear()
        self._group.close()

    def _cwd(self, settings: RoleConfig) -> Path:
        return self._folder / Path(settings.cwd).expanduser() if settings.cwd else Path.cwd()

    def _python(self, name: str) -> str:
        path = self._folder / Path(name).expanduser()
        if found := shutil.which(path if os.sep in name else name):
            return found
        remedy = 'Name an interpreter, such as ".venv/bin/python".'
        raise TemplateFailed(
            f"{path if os.sep in name else name} is no program. {remedy}", "python"
        )

    def _start(self, settings: RoleConfig) -> "_Template":
        python = self._python(settings.python) if settings.python else sys.executable
        if not (cwd := self._cwd(settings)).is_dir():
            raise TemplateFailed(f"There is no folder {cwd}. Create it, or name another.", "cwd")
        ours, theirs = socket.socketpair()
        with theirs:
            try:
                child = self._group.spawn(
                    [python, *_ARGUMENTS, str(theirs.fileno())],
                    lambda line: None,
                    [theirs.fileno()],
                    {**os.environ, **settings.env},
                    cwd,
                )
            except OSError as error:
                ours.close()
                raise TemplateFailed(f"{python} cannot be run: {error}.", "python") from None
        return _Template(child, ours, Preload(self.source(settings).paths, settings.preload))


class _Template:
    def __init__(self, child: Child, control: socket.socket, preload: Preload) -> None:
        self._child, self._control = child, control
        self._preload: Preload | None = preload
        self._one_at_a_time = asyncio.Lock()
        self._waiting, self._retired, self._broken = 0, False, False
        self._libraries_sent = 0
        self.has_forked = False

    @property
    def is_spent(self) -> bool:
        """Whether it has died, or was given up on before it ever forked."""
        return self._broken or not (self.has_forked or self._waiting)

    def retire(self) -> None:
        """It serves the requests that it has, and stays to report its children's exits."""
        self._retired = True
        if not self._waiting:
            with self._control, contextlib.suppress(OSError):
                self._control.shutdown(socket.SHUT_RDWR)
            if not self.has_forked and not self._broken:
                self._child.signal(signal.SIGKILL)

    async def fork(
        self, module: str, libraries: Iterable[str], guard: GuardedGroup, pass_fds: Sequence[int]
    ) -> "_Fork":
        """Raises ConnectionError if the template has died."""
        self._waiting += 1
        try:
            async with self._one_at_a_time:
                if preload := self._preload:
                    self._preload = None
                    await self._child.feed(msgspec.json.encode(preload))
                new = list(libraries)[self._libraries_sent :]
                request = ForkRequest(module, new, guard.id, guard.mark, self._child.mark)
                process = await self._request(request, pass_fds)
                self._libraries_sent += len(new)
                self.has_forked = True
                return process
        except ConnectionError:
            self._broken = True
            raise
        finally:
            self._waiting -= 1
            if self._retired:
                self.retire()

    async def _request(self, request: ForkRequest, pass_fds: Sequence[int]) -> "_Fork":
        loop = asyncio.get_running_loop()
        with contextlib.ExitStack() as ours:
            with contextlib.ExitStack() as theirs:

                def pipe(*, writing: bool) -> tuple[IO[bytes], int]:
                    kept, given = os.pipe()[:: -1 if writing else 1]
                    theirs.callback(os.close, given)
                    return ours.enter_context(os.fdopen(kept, "wb" if writing else "rb")), given

                channel, far_end = socket.socketpair()
                ours.enter_context(channel).setblocking(False)
                theirs.enter_context(far_end)
                files, fds = zip(*(pipe(writing=w) for w in (True, False, False)), strict=True)
                socket.send_fds(self._control, [b"f"], [far_end.fileno(), *fds, *pass_fds])
            await loop.sock_sendall(channel, msgspec.json.encode(request) + b"\n")
            if not (pid := await loop.sock_recv(channel, NUMBER.size)):
                raise ConnectionResetError
            ours.pop_all()
        return _Fork(NUMBER.unpack(pid)[0], self._child.pid, channel, *files)

    async def failure(self, settings: RoleConfig) -> TemplateFailed:
        status, said = await self._child.wait(), await self._child.output_tail()
        if status == os.EX_CONFIG:
            return TemplateFailed(said, "preload")
        problem = f"Python did not start: {describe_exit(status)}."
        if settings.python:
            problem += f" Install this release of covey for {settings.python}."
        return TemplateFailed(f"{problem}\n{said}", "python" if settings.python else "run")


@dataclass
class _Fork:
    """A template's child. Only it holds `sentinel` open, so its end is seen in any case."""

    pid: int
    template: int
    channel: socket.socket
    stdin: IO[bytes]
    stdout: IO[bytes]
    sentinel: IO[bytes]
    ended: bool = False

    def send_signal(self, sig: int) -> None:
        if not self.ended:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, sig)

    def wait(self) -> int:
        with self.channel, self.sentinel:
            status = self._wait()
        self.ended = True
        return status

    def _wait(self) -> int:
        events, has_template = select.poll(), True
        patience: int | None = None  # In milliseconds. There is no limit while all is well.
        for source in (self.channel, self.sentinel):
            events.register(source, select.POLLIN)
        while True:
            # This is judged before the poll, so that a status which was already sent is not missed.
            unreported = patience is not None and not (has_template and can_run(self.template))
            gone = unreported and not _exists(self.pid)
            ready = dict(events.poll(0 if gone else patience))
            if self.channel.fileno() in ready:
                with contextlib.suppress(ConnectionError):
                    if status := self.channel.recv(NUMBER.size):
                        return int(NUMBER.unpack(status)[0])
                events.unregister(self.channel)
                patience, has_template = patience or 1000, False
            if self.sentinel.fileno() in ready:
                events.unregister(self.sentinel)
                patience = 20
            if gone:
                return UNKNOWN_STATUS


def _exists(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
