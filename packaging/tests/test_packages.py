"""Installs what packaging/release left in dist/, as a user would. Run by .ci/packages, as root."""

import os
import re
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
DIST = ROOT / "dist"
LIBRARY = "lib/braid/libnccl-net-braid.so"
ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}
MACHINES = {"x86_64": "X86-64", "aarch64": "AArch64"}
LIBC_FAMILY = re.compile(r"(lib(c|m|dl|rt|pthread|util)|ld-linux-[\w-]+)\.so\.\d")
README = (ROOT / "README.md").read_text()
QEMU = ROOT / "packaging/with-qemu"


def run(*command):
    """Runs a command outside the checkout, and returns its output."""
    done = subprocess.run(
        command,
        cwd="/",
        env=os.environ | {"NCCL_SOCKET_IFNAME": "lo"},
        text=True,
        capture_output=True,
        timeout=1200,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def only(pattern):
    (path,) = DIST.glob(pattern)
    return path


def unpack_tarball(arch, folder):
    run("tar", "-xf", only(f"*-{arch}.tar.gz"), "-C", folder, "--strip-components=1")
    return folder


def pip_install(what, prefix):
    run(sys.executable, "-m", "venv", prefix)
    run(prefix / "bin/pip", "install", what)
    return prefix


def assert_all_reduces(*braid):
    table = run(*braid, "perf", "all_reduce", "--ranks", "2", "-b", "8", "-e", "2M", "-f", "64", "-n", "2")
    assert "# Out of bounds values : 0 OK" in table


def assert_finds_its_library(prefix):
    assert (prefix / "lib/braid/librccl-net-braid.so").read_bytes() == (prefix / LIBRARY).read_bytes()
    assert str(prefix / "lib/braid") in run(prefix / "bin/braid", "env")
    assert (prefix / "share/man/man1/braid-top.1").exists()
    assert (prefix / "share/bash-completion/completions/braid").exists()


def assert_nccl_loads(library):
    # 2.28 reloads its plugin between communicators, which needs the soname and NODELETE to have survived.
    report = run(ROOT / "nccl-tests/referee/referee", library, "--work", "job", "--nccl", "2.28.9")
    assert "all_reduces=" in report


def test_checksums_cover_every_package():
    report = subprocess.check_output(["sha256sum", "--check", "--strict", "SHA256SUMS"], cwd=DIST, text=True)
    packages = [path.name for path in DIST.iterdir() if path.suffix in (".gz", ".deb", ".whl")]
    assert sorted(report.splitlines()) == sorted(f"{name}: OK" for name in packages)
    assert len(packages) == 3 * len(ARCHITECTURES)


@pytest.mark.parametrize("name", [LIBRARY, "bin/braid"])
@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_needs_only_glibc_2_17(arch, name, tmp_path):
    file = unpack_tarball(arch, tmp_path) / name
    assert MACHINES[arch] in run("readelf", "--file-header", file)
    needed = re.findall(r"\(NEEDED\).*\[(.*)\]", run("readelf", "--dynamic", file))
    assert needed and all(LIBC_FAMILY.fullmatch(library) for library in needed), needed
    imports = re.findall(r"(GLOBAL|WEAK) +\w+ +UND (\S+)", run("readelf", "--dyn-syms", "--wide", file))
    assert imports
    for binding, symbol in imports:
        # A function that 2.17 lacks is linked without a version, and would fail only in an old image.
        version = re.search(r"@GLIBC_2\.(\d+)", symbol)
        assert int(version[1]) <= 17 if version else binding == "WEAK", symbol


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_library_exports_only_its_tables_and_stays_loaded(arch, tmp_path):
    library = unpack_tarball(arch, tmp_path) / LIBRARY
    dynamic = run("readelf", "--dynamic", library)
    assert "soname: [libnccl-net.so]" in dynamic and "NODELETE" in dynamic
    exports = run(f"{arch}-linux-gnu-nm", "--dynamic", "--defined-only", "--just-symbols", library).split()
    assert set(exports) == {f"ncclNetPlugin_v{abi}" for abi in range(6, 13)}


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_every_package_has_the_same_library(arch, tmp_path):
    library = (unpack_tarball(arch, tmp_path) / LIBRARY).read_bytes()
    run("dpkg-deb", "--extract", only(f"*_{ARCHITECTURES[arch]}.deb"), tmp_path)
    assert (tmp_path / "usr" / LIBRARY).read_bytes() == library
    with zipfile.ZipFile(only(f"*_{arch}.whl")) as wheel:
        assert [wheel.read(name) for name in wheel.namelist() if name.endswith(LIBRARY)] == [library]
    assert (DIST / "image" / ARCHITECTURES[arch] / Path(LIBRARY).name).read_bytes() == library


def test_a_release_has_notes_and_needs_the_right_tag():
    assert "##" not in (notes := (DIST / "NOTES.md").read_text()) and notes.strip()
    wrong = subprocess.run([ROOT / "packaging/release", "--tag=v0.0.1"], text=True, capture_output=True)
    assert wrong.returncode and "but Cargo.toml has" in wrong.stderr


def test_tarball(tmp_path):
    with tarfile.open(only("*-x86_64.tar.gz")) as archive:
        assert all(entry.uid == 0 and entry.mode in (0o644, 0o755) for entry in archive)
    assert_finds_its_library(unpack_tarball("x86_64", tmp_path))
    assert_all_reduces(tmp_path / "bin/braid")


def test_aarch64_programs_run_under_emulation(tmp_path):
    assert_all_reduces(QEMU, unpack_tarball("aarch64", tmp_path) / "bin/braid")
    # The image's command must do with the image's own glibc.
    assert "braid " in run(
        "qemu-aarch64", "-L", DIST / "image/arm64", DIST / "image/arm64/braid", "--version"
    )
    run(QEMU, DIST / "image/arm64/braid-installer", "install", tmp_path)
    assert (tmp_path / "braid/libnccl-net-braid.so").read_bytes() == (tmp_path / LIBRARY).read_bytes()


def test_deb(tmp_path):
    # A root of its own, in which dpkg believes that this machine's libc is installed.
    (tmp_path / "var/lib/dpkg").mkdir(parents=True)
    (tmp_path / "etc").mkdir()
    (tmp_path / "var/lib/dpkg/status").write_text(run("dpkg", "--status", "libc6"))
    dpkg = ["dpkg", f"--root={tmp_path}", "--log=/dev/null", "--force-script-chrootless"]
    run(*dpkg, "--install", only("*_amd64.deb"))
    assert re.fullmatch(r"[\w ]+ <\S+@\S+>\s*", run("dpkg-deb", "--field", only("*_amd64.deb"), "Maintainer"))
    assert_finds_its_library(tmp_path / "usr")
    assert_all_reduces(tmp_path / "usr/bin/braid")
    assert_nccl_loads(tmp_path / "usr" / LIBRARY)
    shutil.copy("/etc/ld.so.conf", tmp_path / "etc")
    shutil.copytree("/etc/ld.so.conf.d", tmp_path / "etc/ld.so.conf.d")
    run("/sbin/ldconfig", "-r", tmp_path)
    assert not list(tmp_path.rglob("libnccl-net.so")), "ldconfig made Braid the default plugin"
    run(*dpkg, "--purge", "nccl-net-braid")
    assert not (tmp_path / "usr/lib/braid").exists()


def test_wheel(tmp_path):
    pip_install(only("*_x86_64.whl"), tmp_path)
    (metadata,) = tmp_path.glob("lib/*/site-packages/nccl_net_braid-*/METADATA")
    assert metadata.read_text().endswith("Content-Type: text/markdown\n\n" + README)
    assert_finds_its_library(tmp_path)
    assert_all_reduces(tmp_path / "bin/braid")
    assert_nccl_loads(tmp_path / LIBRARY)
    run(tmp_path / "bin/pip", "uninstall", "--yes", "nccl-net-braid")
    assert not (tmp_path / LIBRARY).exists() and not (tmp_path / "bin/braid").exists()


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """A repository of the last commit, since CI's own checkout may be shallow or detached."""
    folder = tmp_path_factory.mktemp("repository")
    run("git", "-C", ROOT, "archive", "--output", folder / "source.tar", "HEAD")
    run("tar", "-xf", folder / "source.tar", "-C", folder)
    (folder / "source.tar").unlink()
    git = ["git", "-C", folder, "-c", "user.name=test", "-c", "user.email=", "-c", "commit.gpgsign=false"]
    for step in (["init"], ["add", "--all"], ["commit", "--no-verify", "--message=Source"]):
        run(*git, *step)
    return folder


@pytest.fixture
def shared_dependencies(monkeypatch):
    """Lets the two builds from source compile their dependencies once."""
    monkeypatch.setenv("CARGO_TARGET_DIR", str(ROOT / "target/from-git"))
    monkeypatch.setenv("CARGO_PROFILE_RELEASE_DEBUG", "false")
    monkeypatch.setenv("CARGO_PROFILE_RELEASE_STRIP", "debuginfo")


def test_the_readme_installs_from_git_and_nccl_runs_a_job_on_that(clone, shared_dependencies, tmp_path):
    install, benchmark, _ = README.split("```sh\n")[1].split("\n```")[0].splitlines()
    run(sys.executable, "-m", "venv", tmp_path)

    def in_environment(line, folder="/"):
        return run("bash", "-ec", f'source "$0/bin/activate"; cd "$1"; {line}', tmp_path, folder)

    in_environment(install, clone)
    assert_finds_its_library(tmp_path)
    assert "# Out of bounds values : 0 OK" in in_environment(benchmark)
    # The referee names the plugin as `braid run` has told it to.
    names = ",".join(f"{name}=${name}" for name in ("NCCL_NET", "NCCL_NET_PLUGIN", "LD_LIBRARY_PATH"))
    job = f'"{ROOT}/nccl-tests/referee/referee" --work job --job once "{tmp_path / LIBRARY},{names}"'
    assert "all_reduces=" in in_environment(f"braid run -- sh -c '{job}'")


def test_cargo_install_from_git(clone, shared_dependencies, tmp_path):
    run("cargo", "install", "--locked", "--git", clone.as_uri(), "--root", tmp_path, "braid")
    assert_all_reduces(tmp_path / "bin/braid")
