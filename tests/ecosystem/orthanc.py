"""Run Debian's Orthanc as a DICOMweb server on the loopback interface."""

import json
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.ecosystem.pages import find_free_port, run_server

EXECUTABLE = Path("/usr/sbin/Orthanc")
PLUGIN = Path("/usr/share/orthanc/plugins/libOrthancDicomWeb.so")
needs_orthanc = pytest.mark.skipif(
    not (EXECUTABLE.exists() and PLUGIN.exists() and shutil.which("gcc")),
    reason="needs the Debian packages orthanc, orthanc-dicomweb, gcc and libc6-dev",
)
# Orthanc 1.10 has no setting for its listen address, so a preloaded bind() sets it.
BIND_SOURCE = """
#include <netinet/in.h>
#include <sys/syscall.h>
#include <unistd.h>

int bind(int socket, const struct sockaddr *address, socklen_t length) {
    if (address->sa_family == AF_INET)
        ((struct sockaddr_in *) address)->sin_addr.s_addr = htonl(INADDR_LOOPBACK);
    return syscall(SYS_bind, socket, address, length);
}
"""


@contextmanager
def run_orthanc(directory):
    """Yield the server's URL; its DICOMweb root is `/dicom-web`."""
    command = ["gcc", "-shared", "-fPIC", "-xc", "-o", directory / "bind.so", "-"]
    subprocess.run(command, input=BIND_SOURCE, text=True, check=True)
    port = find_free_port()
    config = {
        "HttpPort": port,
        "DicomServerEnabled": False,
        "RemoteAccessAllowed": False,
        "Plugins": [str(PLUGIN)],
        "DicomWeb": {"Enable": True},
    }
    (directory / "orthanc.json").write_text(json.dumps(config))
    url = f"http://127.0.0.1:{port}"
    with run_server(f"LD_PRELOAD=./bind.so {EXECUTABLE} orthanc.json", directory, f"{url}/system"):
        # The kernel's notation for a socket that listens on 127.0.0.1.
        assert f"0100007F:{port:04X} 00000000:0000 0A" in Path("/proc/net/tcp").read_text()
        yield url
