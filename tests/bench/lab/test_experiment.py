import pytest

from covey.bench.lab.experiment import Experiment, design
from covey.bench.lab.runner import prepare
from covey.protocol import CoveyError

PLUGGED = "tests.bench.lab.plugged"


def read(tmp_path, text, **flags):
    (file := tmp_path / "experiment.toml").write_bytes(text.encode())
    return design(Experiment(), file, flags)


@pytest.mark.parametrize(
    "text",
    [
        'topology = ["star", "groups:2"]\nsize = [4, 8]\npayload = [10000]\nthink_ms = [5]',
        '\ufeffTopology = "Star, Groups:2,"\r\nSIZE="8,4,8"\r\npayload = "10 kB"\r\nthink-ms = 5',
    ],
)
def test_a_file_may_be_typed_in_many_ways(tmp_path, text):
    assert read(tmp_path, text) == Experiment(
        topology=["star", "groups:2"], size=[4, 8], payload=[10_000], think_ms=[5]
    )


def test_flags_override_the_file_and_its_folders_are_beside_it(tmp_path):
    experiment = read(tmp_path, 'size = 4\nseed = 3\ndocuments = "texts"', size="6")
    assert (experiment.size, experiment.seed) == ([6], 3)
    assert experiment.documents == str(tmp_path / "texts")


def test_a_model_that_nobody_asks_is_not_swept():
    experiment = Experiment(topology=["star"], size=[4], think_ms=[0, 5], model_slots=[2, 1])
    assert [(t.think_ms, t.model_slots) for t in experiment.trials()] == [(0, 0), (5, 2), (5, 1)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed = 1\nsizes = [4]", "line 2, sizes: .* Did you mean 'size'"),
        ("size = 1000", "size: 1000 will not do. Expected `int` <= 200"),
        ("", "It sets nothing"),
        ("size = []", "at least one value"),
        ('payload = "1,000"', "A comma separates values"),
        ('payload = "1,500"', "A comma separates values"),
        ('fault = "kill"', "Choose from none, kill-hub"),
        ('topology = "stra"', "Did you mean 'star'"),
        ('topology = "groups:5"', "a number from 1 to 4"),
        (f'topology = "{PLUGGED}:broken"', "no edges lead to agent-2"),
        (f'topology = "{PLUGGED}:foreign"', "names 'stranger'"),
        ('topology = "nowhere:shape"', "cannot be loaded"),
        (f'workload = "{PLUGGED}:chain"', "Name a subclass of Workload"),
        ('edge_latency_ms = {"a:b" = 5}', "Name an edge by its ends"),
        ('edge_latency_ms = {"agent-0:agent-16" = 5}', "No fleet of the sweep has the edge"),
        ('documents = "missing"', "holds no readable text files"),
        ('size = 100\npayload = "1MB"', "Lower the payload"),
        (f"size = {list(range(2, 100))}\npayload = {list(range(1, 20))}", "Sweep fewer"),
    ],
)
def test_a_mistake_is_named_before_anything_starts(tmp_path, text, message):
    with pytest.raises(CoveyError, match=message):
        prepare(read(tmp_path, text))
