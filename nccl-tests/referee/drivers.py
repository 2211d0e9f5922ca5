"""Fetches NVIDIA's libnccl, and builds the C programs that drive it."""

import ctypes
import re
import sys
import tempfile
import zipfile
from pathlib import Path

from shell import CACHE, cached_program, run
from variations import Environment

HERE = Path(__file__).resolve().parent
ABIS = range(6, 13)
# This release takes only a name such as libx.so in NCCL_NET_PLUGIN.
TAKES_NO_PATH = "2.27.3"
WANTED_SYMBOL = re.compile(
    r" [tT] cuda[A-Z]\w*$| ncclNetSocket$"
    r"| (ncclInitEnv|ncclOpenNetPluginLib|getNcclNet_v[0-9]+|ncclDebugLog)\([^[]*\)$"
)

# What job.c's stand-in device can play.
JOB = {
    "NCCL_TOPO_FILE": str(HERE / "topology.xml"),
    "NCCL_CUMEM_ENABLE": "0",
    "NCCL_CUMEM_HOST_ENABLE": "0",
    "NCCL_NVLS_ENABLE": "0",
    "NCCL_IB_DISABLE": "1",
    "NCCL_RAS_ENABLE": "0",
}


def compiled(source: str, *flags: str) -> str:
    def build(program: Path) -> None:
        run("gcc", "-O2", *flags, "-o", program, HERE / source, "-ldl")

    return cached_program(Path(source).stem, [HERE / source, *sorted(HERE.glob("*.h"))], build)


def libnccl(version: str) -> tuple[Path, Path]:
    """Returns NVIDIA's library and a list of the symbols that the drivers need, fetching the wheel once."""
    library, symbols = CACHE / f"libnccl-{version}.so", CACHE / f"libnccl-{version}.symbols"
    if not symbols.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
            wanted = f"nvidia-nccl-cu12=={version}"
            run(sys.executable, "-m", "pip", "download", "-q", "--no-deps", "-d", scratch, wanted)
            with zipfile.ZipFile(next(Path(scratch).glob("*.whl"))) as wheel:
                Path(wheel.extract("nvidia/nccl/lib/libnccl.so.2", scratch)).replace(library)
            rows = run("nm", "-C", "--defined-only", library).splitlines()
            listing = Path(scratch, symbols.name)
            listing.write_text("".join(f"{row}\n" for row in rows if WANTED_SYMBOL.search(row)))
            listing.replace(symbols)
    return library, symbols


def transport_name(plugin: str) -> str:
    try:
        library = ctypes.CDLL(plugin)
    except OSError as error:
        sys.exit(f"referee: {error}")
    for table in (f"ncclNetPlugin_v{abi}" for abi in reversed(ABIS)):
        if hasattr(library, table) and (name := ctypes.c_char_p.in_dll(library, table).value):
            return name.decode()
    sys.exit(f"referee: {plugin} has no ncclNetPlugin table of version {ABIS[0]} to {ABIS[-1]}")


def prepare(abi: int, env: Environment) -> tuple[str, Environment]:
    """Returns the driver for this work, and the environment that points it into libnccl."""
    library, symbols = libnccl(env["REF_NCCL"])
    env = env | {"REF_LIBNCCL": str(library)}
    if env["REF_WORK"] == "job":
        # NCCL_NET turns NCCL's silent fall back to its own sockets into an error.
        loading = {"NCCL_NET": "Socket"}
        if plugin := env.get("REF_PLUGIN"):
            loading = {"NCCL_NET_PLUGIN": plugin, "NCCL_NET": transport_name(plugin)}
            if env["REF_NCCL"] == TAKES_NO_PATH:
                loading |= {"NCCL_NET_PLUGIN": Path(plugin).name, "LD_LIBRARY_PATH": str(Path(plugin).parent)}
        if ",profiler," in env["REF_JOB"]:
            loading["NCCL_PROFILER_PLUGIN"] = compiled("profiler.c", "-shared", "-fPIC")
        nvml = compiled("nvml.c", "-shared", "-fPIC", "-Wl,-soname,libnvidia-ml.so.1")
        return compiled("job.c"), loading | env | JOB | {"REF_SYMBOLS": str(symbols), "REF_NVML": nvml}
    rows = (line.split(" ", 2) for line in symbols.read_text().splitlines())
    at = {name.split("(")[0]: f"0x{offset}" for offset, _, name in rows}
    if "getNcclNet_v12" not in at:
        sys.exit("referee: only --work job runs on an NCCL older than 2.30")
    wanted = {
        "INIT_ENV": "ncclInitEnv",
        "CUDA_GET_DEVICE": "cudaGetDevice",
        "SOCKET": "ncclNetSocket",
        "OPEN": "ncclOpenNetPluginLib",
        "ADAPTER": f"getNcclNet_v{abi}",
        "LOG": "ncclDebugLog",
    }
    return compiled("drive.c", "-rdynamic"), env | {f"REF_AT_{key}": at[name] for key, name in wanted.items()}
