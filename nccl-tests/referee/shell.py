"""Runs the system tools that the referee is made of."""

import shlex
import subprocess
import sys
from pathlib import Path


def run(*words: str | Path, stdin: str = "", check: bool = True) -> str:
    command = [str(word) for word in words]
    try:
        done = subprocess.run(command, input=stdin, text=True, capture_output=True, check=False)
    except FileNotFoundError:
        sys.exit(f"referee: {command[0]} is missing; install gcc, binutils, iproute2 and nftables")
    if check and done.returncode:
        sys.exit(f"referee: `{shlex.join(command)}` failed: {done.stderr.strip()}")
    return done.stdout
