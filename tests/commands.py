"""Run `xmr` as users do: in this process, on the shared cluster, or as a process of its own."""

import contextlib
import io
import json
import subprocess
import sys

import psutil

from xmr.cli.app import xmr as command_group

XMR = [sys.executable, "-m", "xmr"]


def run_command(*arguments):
    """The `--json` result. Errors are raised."""
    with contextlib.redirect_stdout(io.StringIO()) as output:
        command_group.main([*map(str, arguments), "--json"], standalone_mode=False)
    return json.loads(output.getvalue())


@contextlib.contextmanager
def start_command(*arguments, **options):
    process = subprocess.Popen(
        [*XMR, *map(str, arguments), "--json"],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        **options,
    )
    try:
        yield process
    finally:
        if process.poll() is None:
            kill_with_children(process.pid)
        process.communicate()


def wait_for_result(process):
    output, messages = process.communicate(timeout=600)
    assert process.returncode == 0, messages
    return json.loads(output)


def kill_with_children(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        for member in [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()


def filter_running(processes):
    def is_running(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    return list(filter(is_running, processes))
