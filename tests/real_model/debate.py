"""The debate that docs/topology-lab.md records: `pytest -s tests/real_model/debate.py`."""

import json
import subprocess


def test_a_small_debate(model, tmp_path):
    (tmp_path / "study.toml").write_text(
        f'[[voter]]\nmodel = "{model["model"]}"\nbase_url = "{model["base_url"]}"\n'
        "settings = { temperature = 0.7, max_tokens = 24 }\nlimits = { concurrency = 1 }\n"
        '[prompts]\nfirst = "$question\\nReply with the number alone."\n'
        'revise = "$question\\nOthers answered:\\n$others\\nReply with the number alone."\n'
    )
    command = "covey bench debate --settings study.toml --size 3 --topology mesh --limit 6"
    subprocess.run([*command.split(), "--yes", "--out", "run"], cwd=tmp_path, check=True)
    summary = json.loads((tmp_path / "run" / "results.json").read_text())["summary"]
    assert len(summary) == 4 and all(row["tokens"] > 0 for row in summary)
