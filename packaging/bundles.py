"""Packs a built plugin and `braid` as a tarball, a .deb or a wheel.

All three have one layout, in which `braid` finds the library at ../lib/braid. The library has a folder
to itself because its soname is libnccl-net.so: in a folder that ldconfig scans, it would become NCCL's
default plugin for the whole host.
"""

import dataclasses
import io
import json
import os
import shutil
import stat
import subprocess
import tarfile
import tempfile
import time
import zipfile
from pathlib import Path

from wheel.wheelfile import WheelFile

ROOT = Path(__file__).resolve().parent.parent
CRATE = "nccl-net-braid"
LIBRARY = "libnccl-net-braid.so"
# The name that AMD's RCCL looks for.
RCCL_LIBRARY = "librccl-net-braid.so"
# Debian's tools demand an address. This one is reserved, so a packager gives their own.
MAINTAINER = os.environ.get("BRAID_MAINTAINER", "Braid contributors <maintainers@braid.invalid>")
EXECUTABLE, READABLE = 0o755, 0o644
COMPLETIONS = {
    "bash": "share/bash-completion/completions/braid",
    "zsh": "share/zsh/vendor-completions/_braid",
    "fish": "share/fish/vendor_completions.d/braid.fish",
}
DEBIAN = ROOT / "packaging/debian"
# What the .deb alone holds, by its path under the root.
DEB_FILES = {
    "usr/lib/systemd/system/braid-exporter.service": (DEBIAN / "braid-exporter.service", READABLE),
    "usr/lib/sysusers.d/braid.conf": (DEBIAN / "sysusers.conf", READABLE),
    "usr/lib/tmpfiles.d/braid.conf": (DEBIAN / "tmpfiles.conf", READABLE),
    "DEBIAN/postinst": (DEBIAN / "postinst", EXECUTABLE),
    "DEBIAN/prerm": (DEBIAN / "prerm", EXECUTABLE),
}


@dataclasses.dataclass(frozen=True)
class Project:
    version: str
    summary: str
    license: str
    target_folder: Path

    @classmethod
    def read(cls) -> "Project":
        command = ["cargo", "metadata", "--no-deps", "--format-version=1"]
        workspace = json.loads(subprocess.check_output(command, cwd=ROOT))
        crate = next(package for package in workspace["packages"] if package["name"] == CRATE)
        target_folder = Path(workspace["target_directory"])
        return cls(crate["version"], crate["description"], crate["license"], target_folder)

    @property
    def python_stem(self) -> str:
        return f"{CRATE.replace('-', '_')}-{self.version}"

    @property
    def python_metadata(self) -> str:
        return (
            f"Metadata-Version: 2.2\nName: {CRATE}\nVersion: {self.version}\n"
            f"Summary: {self.summary}\nLicense: {self.license}\n"
            f"Description-Content-Type: text/markdown\n\n{(ROOT / 'README.md').read_text('utf-8')}"
        )


@dataclasses.dataclass(frozen=True)
class Build:
    """The folder in which cargo left one architecture's files."""

    folder: Path
    # A build that this machine can run, if this one is for another architecture.
    native: "Build | None" = None

    def manual(self) -> dict[str, bytes]:
        """The man pages and shell completions, by their paths under a prefix."""
        braid = (self.native or self).command
        with tempfile.TemporaryDirectory() as folder:
            subprocess.run([braid, "man", folder], check=True)
            files = {f"share/man/man1/{it.name}": it.read_bytes() for it in sorted(Path(folder).iterdir())}
        for shell, path in COMPLETIONS.items():
            files[path] = subprocess.check_output([braid, "completions", shell])
        return files

    @property
    def library(self) -> Path:
        return self.folder / "libnccl_net_braid.so"

    @property
    def command(self) -> Path:
        return self.folder / "braid"

    def data_files(self) -> dict[str, tuple[Path, int]]:
        """What every package holds besides the command: a source and a mode, by path under the prefix."""
        return {
            f"lib/braid/{LIBRARY}": (self.library, READABLE),
            "share/braid/slurm/prolog": (ROOT / "deploy/slurm/prolog", EXECUTABLE),
            "share/braid/slurm/train.sbatch": (ROOT / "deploy/slurm/train.sbatch", READABLE),
        }


def place(source: Path, destination: Path, mode: int) -> None:
    destination.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(source, destination)
    destination.chmod(mode)


def lay_out(build: Build, prefix: Path) -> None:
    place(build.command, prefix / "bin/braid", EXECUTABLE)
    for name, (source, mode) in build.data_files().items():
        place(source, prefix / name, mode)
    (prefix / "lib/braid" / RCCL_LIBRARY).symlink_to(LIBRARY)
    for name, content in build.manual().items():
        (prefix / name).parent.mkdir(parents=True, exist_ok=True)
        (prefix / name).write_bytes(content)
        (prefix / name).chmod(READABLE)
    place(ROOT / "LICENSE", prefix / "share/doc" / CRATE / "copyright", READABLE)


def as_installed(entry: tarfile.TarInfo) -> tarfile.TarInfo:
    """Forgets the builder's account and umask."""
    entry.uid = entry.gid = 0
    entry.uname = entry.gname = "root"
    entry.mode = EXECUTABLE if entry.mode & stat.S_IXUSR else READABLE
    return entry


def tarball(project: Project, build: Build, arch: str, out: Path) -> Path:
    stem = f"{CRATE}-{project.version}-linux-{arch}"
    path = out / f"{stem}.tar.gz"
    with tempfile.TemporaryDirectory() as tree, tarfile.open(path, "w:gz") as archive:
        lay_out(build, Path(tree))
        archive.add(tree, stem, filter=as_installed)
    return path


def deb(project: Project, build: Build, arch: str, glibc: str, out: Path) -> Path:
    path = out / f"{CRATE}_{project.version}_{arch}.deb"
    with tempfile.TemporaryDirectory() as scratch:
        tree = Path(scratch)
        lay_out(build, tree / "usr")
        for name, (source, mode) in DEB_FILES.items():
            place(source, tree / name, mode)
        kib = sum(file.stat().st_size for file in tree.rglob("*")) // 1024
        (tree / "DEBIAN/control").write_text(
            f"Package: {CRATE}\nVersion: {project.version}\nArchitecture: {arch}\n"
            f"Maintainer: {MAINTAINER}\nSection: net\nPriority: optional\nInstalled-Size: {kib}\n"
            f"Depends: libc6 (>= {glibc})\nDescription: {project.summary}\n"
            " Holds the plugin and the braid command. Start a job with `braid run -- COMMAND`.\n"
        )
        for folder in tree.glob("**/"):
            folder.chmod(EXECUTABLE)
        # gzip, since the dpkg of an old image knows no zstd.
        command = ["dpkg-deb", "--root-owner-group", "-Zgzip", "--build", scratch, str(path)]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return path


def wheel(project: Project, build: Build, platforms: list[str], out: Path) -> Path:
    stem = project.python_stem
    path = out / f"{stem}-py3-none-{'.'.join(platforms)}.whl"
    tags = "".join(f"Tag: py3-none-{platform}\n" for platform in platforms)
    header = f"Wheel-Version: 1.0\nGenerator: {CRATE}\nRoot-Is-Purelib: false\n{tags}"
    # A wheel cannot hold a link.
    data = build.data_files() | {f"lib/braid/{RCCL_LIBRARY}": (build.library, READABLE)}
    entries = [
        (f"{stem}.data/scripts/braid", build.command.read_bytes(), EXECUTABLE),
        *((f"{stem}.data/data/{name}", content, READABLE) for name, content in build.manual().items()),
        *((f"{stem}.data/data/{name}", source.read_bytes(), mode) for name, (source, mode) in data.items()),
        (f"{stem}.dist-info/LICENSE", (ROOT / "LICENSE").read_bytes(), READABLE),
        (f"{stem}.dist-info/METADATA", project.python_metadata.encode(), READABLE),
        (f"{stem}.dist-info/WHEEL", header.encode(), READABLE),
    ]
    with WheelFile(path, "w") as archive:
        for name, content, mode in entries:
            entry = zipfile.ZipInfo(name, time.gmtime()[:6])
            entry.external_attr = (stat.S_IFREG | mode) << 16
            archive.writestr(entry, content, zipfile.ZIP_DEFLATED)
    return path


def source_distribution(project: Project, out: Path) -> Path:
    path = out / f"{project.python_stem}.tar.gz"
    tracked = subprocess.check_output(["git", "ls-files", "-z"], cwd=ROOT, text=True).split("\0")[:-1]
    with tarfile.open(path, "w:gz") as archive:
        for name in tracked:
            archive.add(ROOT / name, f"{project.python_stem}/{name}", filter=as_installed)
        metadata = project.python_metadata.encode()
        entry = tarfile.TarInfo(f"{project.python_stem}/PKG-INFO")
        entry.size, entry.mtime = len(metadata), int(time.time())
        archive.addfile(entry, io.BytesIO(metadata))
    return path
