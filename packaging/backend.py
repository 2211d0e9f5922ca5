"""The build back end (PEP 517) behind `pip install` of the source. It builds for this machine only."""

import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import bundles

# Line tables would be most of each file. Symbols stay, for profiles and backtraces.
WITHOUT_DEBUG_INFO = {"CARGO_PROFILE_RELEASE_DEBUG": "false", "CARGO_PROFILE_RELEASE_STRIP": "debuginfo"}
PLUGIN_AND_COMMAND = ["--locked", "--release", "-p", bundles.CRATE, "-p", "braid"]


def project() -> bundles.Project:
    if sys.platform != "linux":
        sys.exit("Braid runs on Linux only")
    if not shutil.which("cargo"):
        sys.exit("Building Braid needs Rust, and cargo is not on PATH. A released wheel needs neither.")
    return bundles.Project.read()


def build_wheel(
    wheel_directory: str, config_settings: object = None, metadata_directory: object = None
) -> str:
    braid = project()
    command = ["cargo", "build", *PLUGIN_AND_COMMAND]
    subprocess.run(command, cwd=bundles.ROOT, env=os.environ | WITHOUT_DEBUG_INFO, check=True)
    build = bundles.Build(braid.target_folder / "release")
    return bundles.wheel(braid, build, [f"linux_{platform.machine()}"], Path(wheel_directory)).name


def build_sdist(sdist_directory: str, config_settings: object = None) -> str:
    return bundles.source_distribution(project(), Path(sdist_directory)).name
