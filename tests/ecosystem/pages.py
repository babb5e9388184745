"""Run the code blocks of the manual's pages."""

import os
import re
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.request import urlopen

from tests.helpers import ROOT

DEFAULT_BIN_DIRECTORY = Path(sys.executable).parent
BARE_BIN_DIRECTORY = ROOT / ".venv-bare" / "bin"
SHORT_TRAINING = {"--epochs 60": "--epochs 1 --steps_per_epoch 2 --batch_size 2"}
# The longest script trains six networks, and may share its cores with another test process.
SCRIPT_TIMEOUT_SECONDS = 1800


def read_code_blocks(page, **replacements):
    """Return the page's `sh` and `python` blocks as shell scripts, with `replacements` applied."""
    blocks = re.findall(r"```(sh|python)\n(.*?)```", (ROOT / "docs" / page).read_text(), re.S)
    scripts = [text if kind == "sh" else f"python - <<'END'\n{text}END" for kind, text in blocks]
    for placeholder, value in replacements.items():
        assert any(placeholder in script for script in scripts), placeholder
        pattern = rf"\b{placeholder}\b" if placeholder.isupper() else re.escape(placeholder)
        scripts = [re.sub(pattern, lambda _, v=value: str(v), script) for script in scripts]
    return scripts


def start_script(script, directory, bin_directory=DEFAULT_BIN_DIRECTORY, **options):
    environment = {
        k: v for k, v in os.environ.items() if not k.startswith(("PYTHONPATH", "MLFLOW_T"))
    }
    environment |= {
        "PATH": f"{bin_directory}:{os.environ['PATH']}",
        "XDG_CACHE_HOME": str(directory / ".cache"),
    }
    environment |= {
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "no_proxy": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
    }
    command = ["bash", "-ec", script]
    return subprocess.Popen(
        command, cwd=directory, env=environment, text=True, start_new_session=True, **options
    )


def run_script(script, directory, bin_directory=DEFAULT_BIN_DIRECTORY, status=0):
    process = start_script(
        script, directory, bin_directory, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )
    try:
        output = process.communicate(timeout=SCRIPT_TIMEOUT_SECONDS)[0]
    except BaseException:
        os.killpg(process.pid, signal.SIGKILL)
        raise
    assert process.returncode == status, output[-2500:]
    return output


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@contextmanager
def run_server(script, directory, url):
    with (directory / "server.log").open("w") as log:
        process = start_script(script, directory, stdout=log, stderr=log)
    try:
        for _ in range(300):
            assert process.poll() is None, (directory / "server.log").read_text()[-2500:]
            try:
                urlopen(url, timeout=60).close()
                break
            except OSError:
                time.sleep(1)
        yield
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
