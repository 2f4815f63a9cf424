import signal
import subprocess
import sys
import urllib.request

import httpx2
import pytest

from tests import servers
from tests.commands import XMR, run_command
from tests.samples import publish_arrays
from xmr import tracking
from xmr.cli.app import COMMANDS
from xmr.core.errors import UserError

PRINT_HEAVY_IMPORTS = "print('heavy:', sorted({'torch', 'ray', 'mlflow'} & set(sys.modules)))"


def run_and_list_imports(*arguments):
    script = f"import sys\nfrom xmr.cli.app import main\ntry: main()\nfinally: {PRINT_HEAVY_IMPORTS}"
    return subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True)


def test_help_lists_every_command_without_heavy_imports():
    output = run_and_list_imports("--help").stdout
    assert all(f"\n  {name} " in output for name in COMMANDS)
    assert output.endswith("heavy: []\n")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("train shop --workers 0", "--workers"),
        ("train shop --set epochs", "KEY=VALUE"),
        ("train shop --set epoch=3", "Did you mean epochs"),
        ("train shop --name a/b", "cannot be a name"),
        ("train missing", "no dataset 'missing'"),
        ("tune shop --method cca --space nowhere.yaml", "no search space file"),
        ("compare shop --methods dscgcn,other", "no method 'other'"),
        ("run nowhere.csv --method other", "no method 'other'"),
    ],
)
def test_a_mistake_exits_2_with_its_cause_before_heavy_imports(home, arguments, cause):
    publish_arrays("shop")
    process = run_and_list_imports(*arguments.split())
    assert (process.returncode, process.stdout) == (2, "heavy: []\n")
    assert cause in process.stderr.splitlines()[-1]


def test_a_job_refuses_a_home_that_would_vanish(monkeypatch):
    monkeypatch.setenv("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}")
    monkeypatch.setenv("XMR_HOME", "results")
    with pytest.raises(UserError, match="absolute path"):
        run_command("list")


def test_list_and_the_ui_show_the_workspace(home, tmp_path):
    assert run_command("list") == {"home": str(home), "datasets": [], "models": []}
    tracking.Run.start("a run", publish_arrays("shop").manifest, "train")
    assert [(dataset["name"], dataset["items"]) for dataset in run_command("list")["datasets"]] == [
        ("shop", 240)
    ]

    [port], log = servers.find_free_ports(1), tmp_path / "log"
    with servers.run_process([*XMR, "ui", "--port", port], log) as ui:
        servers.wait_until(lambda: f"http://127.0.0.1:{port}" in log.read_text(), process=ui)
        address = f"http://127.0.0.1:{port}/api/2.0/mlflow/experiments/get-by-name?experiment_name=shop"
        assert b'"name": "shop"' in urllib.request.urlopen(address).read()
        own_origin = f"http://127.0.0.1:{port}"
        for headers, expected_status in (
            ({"Origin": f"http://localhost:{port + 1}"}, 403),
            ({"Origin": "null"}, 403),
            ({"Sec-Fetch-Site": "same-site"}, 403),
            ({"Origin": own_origin, "Sec-Fetch-Site": "same-origin"}, 200),
        ):
            url = f"{own_origin}/ajax-api/2.0/mlflow/registered-models/create"
            response = httpx2.post(url, json={"name": "new"}, headers=headers, trust_env=False, timeout=60)
            assert response.status_code == expected_status
        ui.send_signal(signal.SIGINT)
        assert ui.wait(30) == 0
    with pytest.raises(OSError, match="refused"):
        urllib.request.urlopen(address)
