"""Starts `forerun serve` for a benchmark, in a process of its own so that the clients do not share its interpreter."""

import os
import re
import secrets
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from forerun.bench.chat_client import Endpoint
from forerun.errors import ForerunError


@contextmanager
def own_server(name: str, arguments: Sequence[str]) -> Iterator[Endpoint]:
    key = secrets.token_hex(16)
    command = [sys.executable, "-m", "forerun", "serve", "--port=0", *arguments]
    environment = os.environ | {"FORERUN_API_KEY": key}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as child:
        try:
            assert child.stderr
            line = "the server did not start"
            for line in child.stderr:
                if ready := re.fullmatch(r"Serving .* at (\S+)\n", line):
                    break
            else:
                raise ForerunError(line.strip().removeprefix("forerun: "))
            threading.Thread(target=sys.stderr.writelines, args=[child.stderr], daemon=True).start()
            yield Endpoint(name, ready[1], key, salted=True, process_id=child.pid)
        finally:
            child.kill()
