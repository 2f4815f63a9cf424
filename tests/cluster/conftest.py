import os
import socket
import subprocess

import pytest


@pytest.fixture(scope="session")
def namespaces():
    """Fails unless the tests run in network and process namespaces of their own."""
    has_network = any(name.startswith(("eth", "en", "wl")) for _, name in socket.if_nameindex())
    if has_network or os.getppid() != 1:
        pytest.fail("Run this with `make test-nodes`, which gives it namespaces of its own.")
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
