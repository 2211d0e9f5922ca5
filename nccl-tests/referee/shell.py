"""Runs the system tools that the referee is made of, and keeps the programs that they build."""

import hashlib
import os
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "nccl-referee"


def run(*words: str | Path, stdin: str = "", check: bool = True) -> str:
    command = [str(word) for word in words]
    try:
        done = subprocess.run(command, input=stdin, text=True, capture_output=True, check=False)
    except FileNotFoundError:
        sys.exit(f"referee: {command[0]} is missing; install Rust, gcc, binutils, iproute2 and nftables")
    if check and done.returncode:
        sys.exit(f"referee: `{shlex.join(command)}` failed: {done.stderr.strip()}")
    return done.stdout


def cached_program(name: str, sources: list[Path], build: Callable[[Path], object]) -> str:
    """Returns the program for these sources, which `build` writes unless an earlier run has."""
    digest = hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()
    program = CACHE / f"{name}-{digest[:12]}"
    if not program.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        # Files enter the cache whole, since referees may run side by side.
        with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
            build(Path(scratch, name))
            Path(scratch, name).replace(program)
    return str(program)
