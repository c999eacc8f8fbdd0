import os

import pytest

from covey.protocol import BusError, ConfigError, LaunchError
from covey.runtime import FleetConfig, RoleConfig, connect, launch
from covey.runtime.launcher.config import FleetFile
from covey.topologies import Hierarchical, Star

AGENT = '[agents.reader]\nrun = "readers:reader"\nreplicas = 2\n'
READERS = """
from dataclasses import dataclass
from covey.runtime import Agent

reader, failing = Agent("reader"), Agent("failing")
failing.on_start(lambda: 1 / 0)

@dataclass
class Voice:
    loud: bool = False

@dataclass
class Options:
    greeting: str
    voice: Voice | None = None

def make(options: Options):
    agent = Agent("any")
    agent.handler(lambda: options.greeting, name="greet")
    return agent
"""
EAGER = """
from pathlib import Path
from covey.runtime import launch

launch(Path(__file__).parent).open()
"""


@pytest.fixture
def write(tmp_path):
    folder = tmp_path / "a földer"
    folder.mkdir()
    (folder / "readers.py").write_text(READERS)
    (folder / "broken.py").write_text("\nimport not_installed\n")
    (folder / "eager.py").write_text(EAGER)

    def write(text):
        (folder / "fleet.toml").write_bytes(text.encode())
        return folder / "fleet.toml"

    return write


def test_a_file_as_people_save_it_reads_as_the_clean_one(write):
    clean = FleetFile(write(f'topology = "star"\n{AGENT}')).read()
    typed = '\ufeffTopology = " Star "\r\n\r\n[Agents.reader]\r\n'
    typed += 'RUN = "readers:reader "\r\nreplicas = "2"'
    assert FleetFile(write(typed)).read() == clean and clean.topology == Star()


def test_a_topology_table_chooses_the_hub_and_relays(write):
    table = (
        '[topology]\nkind = "hierarchical"\nhub = "reader-1"\nfan_out = 2\nrelays_work = false\n'
    )
    expected = Hierarchical(hub="reader-1", fan_out=2, relays_work=False)
    assert FleetFile(write(table + AGENT)).read().topology == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            AGENT + "concurency = 2",
            "line 4, agents.reader.concurency: .* Did you mean 'concurrency'",
        ),
        (AGENT + 'topology = "star"', "line 4, .*Move it above"),
        (AGENT + "concurrency = 0", "line 4, agents.reader.concurrency: Expected `int` >= 1"),
        (AGENT + "Replicas = 3", "given twice"),
        ('topology = "stars"\n' + AGENT, "line 1, topology: .* Did you mean 'star'"),
        ('name = "my fleet"\n' + AGENT, "line 1, name: 'my fleet' is not a valid fleet name"),
        ('[agents."a.b"]\nrun = "a:b"', "line 1, .*not a valid role name"),
        ('[agents.a]\nrun = "readers.py"', "line 2, agents.a.run: .*not module:attribute"),
        ("[agents.a]\nreplicas = 2", "`run` is missing"),
        ('topology = {kind = "star", hub = "reader-2"}\n' + AGENT, "neither a role nor a member"),
        ('topology.edges = [["reader-0", "reader-0"]]\n' + AGENT, "No edges lead .* to reader-1"),
        ("name = docs", r"not valid TOML: .*line 1"),
        ('name =\xa0"docs"', "line 1, column 7.*no-break space"),
        (AGENT + "options.a = “b”", "line 4.*left double quotation mark"),
        ("```toml\n" + AGENT, "line 1.*grave accent"),
        (AGENT + "weight = [1, -2]", "line 4, agents.reader.weight"),
        (AGENT.replace("2", "3") + "weight = [1, 2]", "line 4, .*2 weights for 3 replicas"),
        (AGENT + "options.limit = inf", "line 4, agents.reader.options: .*holds inf"),
        (AGENT + "replica_options = [{a = nan}]", "line 4, .*replica_options: .*holds nan"),
        (AGENT + 'model = "gpt"', "line 4, .*go in `options`"),
        ('hub = "reader"\n' + AGENT, r"line 1, hub: .*under \[topology\].* star or hier"),
        ('[topology]\nkind = "star"\nfan_out = 2\n' + AGENT, "line 3, .*`kind` is hierarchical"),
        ("replicas = 2\n" + AGENT, r"line 1, replicas: .*under \[agents.NAME\]"),
        ("", "There is no agent"),
    ],
)
def test_a_mistake_names_its_place_and_remedy(write, text, message):
    with pytest.raises(ConfigError, match=message):
        FleetFile(write(text)).read()


@pytest.mark.parametrize(
    ("run", "message"),
    [
        ("reeders:reader", "no module 'reeders'.* Did you mean 'readers'"),
        ("readers:raeder", "Did you mean 'reader'"),
        ("broken:reader", r"(?s)broken.py\", line 2.*No module named 'not_installed'"),
        ("eager:reader", "eager launches a fleet when it is imported.*__main__"),
        ("queue:reader", r"already has a module named 'queue'. Rename .*queue\.py"),
    ],
)
async def test_a_bad_import_is_reported_before_anything_starts(write, run, message):
    file = write(f'[agents.a]\nrun = "{run}"')
    (file.parent / "queue.py").touch()
    with pytest.raises(ConfigError, match=r"line 2, agents\.a\.run") as caught:
        await launch(file).__aenter__()
    assert caught.match(message) and not (file.parent / ".covey").exists()


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ("", "line 1, agents.a.options: .*missing required field `greeting`"),
        ('options.greeting = "a"\noptions.vioce = {}', "line 4, .*Did you mean 'voice'"),
        ("[agents.a.options.voice]\nlowd = true", r"line 4, .*options\.voice\.lowd: .*'loud'"),
        ("options.greeting = 1", r"line 3, .*Expected `str`, got `int` - at `\$.greeting`"),
    ],
)
def test_a_mistake_in_options_is_reported_with_its_line(write, lines, message):
    with pytest.raises(ConfigError, match=message):
        launch(write(f'[agents.a]\nrun = "readers:make"\n{lines}')).open()


async def test_a_failing_start_up_hook_fails_the_launch_with_its_traceback(write, start_fleet):
    with pytest.raises(LaunchError, match=r"(?s)a-0 did not start.*ZeroDivisionError") as caught:
        await start_fleet(write('[agents.a]\nrun = "readers:failing"')).__aenter__()
    assert str(caught.value).count('File "') == 1


def test_a_factory_gets_its_options_on_a_private_server_that_needs_its_token(write):
    file = write('[agents.a]\nrun = "readers:make"\nweight = [2.5]\nOptions.Greeting = "hi"')
    with launch(file) as fleet:
        assert fleet.call("a", "greet") == "hi" and fleet.members()[0].weight == 2.5
        assert (file.parent / ".covey").stat().st_mode & 0o777 == 0o700
        with pytest.raises(BusError, match=r"(?i)authorization"):
            connect("nats://" + fleet.url.partition("@")[2]).__enter__()
        with pytest.raises(LaunchError, match=f"already up.*process {os.getpid()}"):
            launch(file).__enter__()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"topology": "starr"}, "Did you mean 'star'"),
        ({"topology": Star}, "is not a topology"),
        ({"topology": Hierarchical(fan_out=0)}, "topology is not valid.*fan_out"),
        ({"drain_timeout": "soon"}, "drain_timeout"),
        ({"agents": {"reader": RoleConfig(run="readers:reader", replicas=-1)}}, "replicas"),
        ({"agents": {"reader": RoleConfig(run="readers.py")}}, "not module:attribute"),
    ],
)
async def test_settings_given_in_python_are_checked_too(settings, message, tmp_path):
    with pytest.raises(ConfigError, match=message):
        async with launch(FleetConfig(**settings), folder=tmp_path):
            pass
