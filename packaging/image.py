"""Lays out the files of the container image, which starts from scratch."""

import re
import subprocess
from pathlib import Path

import bundles
from bundles import EXECUTABLE, READABLE, place

GLIBC_LICENSE = Path("/usr/share/doc/libc6/copyright")


def add_glibc(command: Path, compiler: str, folder: Path) -> None:
    """Adds the loader and the libraries that `braid` names, so that the exporter needs no base image."""
    headers = subprocess.check_output(
        ["readelf", "--program-headers", "--dynamic", command], text=True, env={"PATH": "/usr/bin:/bin"}
    )
    (loader,) = re.findall(r"interpreter: /(\S+)\]", headers)
    libraries = [f"lib/{name}" for name in re.findall(r"\(NEEDED\).*\[(.*)\]", headers)]
    for path in [loader, *libraries]:
        source = subprocess.check_output([compiler, f"-print-file-name={Path(path).name}"], text=True)
        place(Path(source.strip()), folder / path, EXECUTABLE)
    place(GLIBC_LICENSE, folder / "LICENSE.glibc", READABLE)


def lay_out(version: str, build: bundles.Build, installer: Path, compiler: str, folder: Path) -> None:
    place(installer, folder / "braid-installer", EXECUTABLE)
    place(build.command, folder / "braid", EXECUTABLE)
    place(build.library, folder / bundles.LIBRARY, READABLE)
    place(bundles.ROOT / "LICENSE", folder / "LICENSE", READABLE)
    add_glibc(build.command, compiler, folder)
    (folder / "VERSION").write_text(f"{version}\n")
    (folder / "VERSION").chmod(READABLE)
    for inner in folder.glob("**/"):
        inner.chmod(EXECUTABLE)
