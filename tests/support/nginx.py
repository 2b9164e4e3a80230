"""Real nginx in front of a gateway, set up as docs/deployment.md says."""

import grp
import re
import socket
from contextlib import suppress
from pathlib import Path

from tests.support.parts import Part, certificate, free_port, program

GUIDE = Path(__file__).parents[2] / "docs/deployment.md"


def recipe(opening):
    """The guide's block of code that starts so."""
    (block,) = re.findall(rf"(?s)```\w+\n({re.escape(opening)}.*?)```", GUIDE.read_text())
    return block


def documented(gateway_url, prefix=""):
    """The guide's `location` block, for the root or for its path prefix, "/llm"."""
    lines = recipe("location / ").splitlines()
    if prefix:
        changed = recipe(f"location {prefix}/ ").splitlines()
        lines[: len(changed)] = changed
    return "\n".join(lines).replace("http://127.0.0.1:8000", gateway_url)


def nginx(folder, location, *, prefix="", tls=False):
    """`.url` ends in `prefix`. With `tls`, `.certificate` is the file to trust."""
    folder, port = Path(folder), free_port()
    folder.mkdir(parents=True, exist_ok=True)
    cert, key = certificate(folder) if tls else (None, None)
    ssl = f" ssl; ssl_certificate {cert}; ssl_certificate_key {key}" if tls else ""
    kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    (folder / "nginx.conf").write_text(
        f"user root {grp.getgrgid(0).gr_name};"  # ignored unless run as root
        "daemon off; master_process off; pid nginx.pid; events {}\n"
        f"http {{ access_log off; {''.join(f'{kind}_temp_path {kind};' for kind in kinds)}\n"
        f"server {{ listen 127.0.0.1:{port}{ssl};\n{location}\n}} }}"
    )

    def listens():
        with suppress(OSError), socket.create_connection(("127.0.0.1", port), timeout=5):
            return True

    command = [program("nginx"), "-p", folder, "-e", "stderr", "-c", "nginx.conf"]
    part = Part(command, folder / "nginx.log", f"http{'s' * tls}://127.0.0.1:{port}{prefix}", listens)
    part.certificate = cert and str(cert)
    return part
