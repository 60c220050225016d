"""Compiling driver/ into a library that takes the place of CUDA's, for the torch of this Python."""

import hashlib
import importlib.util
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

DRIVER = Path(__file__).with_name("driver")
NAME = "libcuda.so.1"
HEADER_FOLDERS = [
    "nvidia/cu13/include",
    "nvidia/cudnn/include",
    "nvidia/nccl/include",
    # Only Triton's wheel has the crt/ headers that the others include.
    "triton/backends/nvidia/include",
]
TORCH_LIBRARIES = ["torch_cuda", "c10_cuda", "torch_python", "caffe2_nvrtc", "torch_cpu", "torch_cuda_linalg"]

CUDA_FUNCTION = re.compile(r"_*cuda|cu[A-Z]|cublas|cudnn|nccl")
# These need no GPU, so NVIDIA's own libraries answer.
LEFT_TO_NVIDIA = re.compile(
    r"GetVersion|GetCudartVersion|cudnnGetProperty|^(cudnn|nccl)Get(Last)?Error|^cuFile"
)

STUB_DECLARATIONS = """
int standin_cublas(void* handle, const char* name);
int standin_cudnn(void* handle, const char* name);
int standin_nccl_lacks(const char* name);
static int descriptor;
"""
# A function that torch imports and driver/ lacks gets the first body whose pattern fits its name.
STUB_BODIES = {
    r"^cublas.*([Gg]emm|gemv|[Dd]ot|Batched)": "return standin_cublas(first, __func__);",
    r"^cudnn(BackendExecute|BatchNorm|RNNForward|RNNBackward)": "return standin_cudnn(first, __func__);",
    r"^nccl(Reduce|ReduceScatter|Gather|Scatter)$": "return standin_nccl_lacks(__func__);",
    r"Create.*Descriptor$|^cublasLt.*Create$": "*first = &descriptor; return 0;",
    r"": "return 0;",
}


class Unavailable(Exception):
    """This machine lacks something that the stand-in needs."""


def find_or_build():
    """The library's path. It is built once for each version of torch and of the source."""
    packages = _cuda_packages()
    digest = hashlib.sha256()
    for path in [Path(__file__), packages / "torch/version.py", *sorted(DRIVER.glob("*.*"))]:
        digest.update(path.read_bytes())
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "fedsim-standin")
    library = cache / digest.hexdigest()[:16] / NAME
    if not library.exists():
        _require_tools()
        library.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=library.parent) as scratch:
            _build(packages, Path(scratch)).replace(library)
    return library


def _cuda_packages():
    """The folder that holds torch and NVIDIA's wheels."""
    torch = importlib.util.find_spec("torch")
    if torch is None:
        raise Unavailable("torch is not installed")
    packages = Path(torch.origin).parent.parent
    for needed in ["torch/lib/libtorch_cuda.so", *HEADER_FOLDERS]:
        if not (packages / needed).exists():
            raise Unavailable(f"it needs torch's Linux build for CUDA 13, with {packages / needed}")
    return packages


def _require_tools():
    for tool in ("g++", "nm"):
        if not shutil.which(tool):
            raise Unavailable(f"it needs a compiler, and there is no {tool} on the PATH")


def _build(packages, scratch):
    headers = [f"-isystem{packages / folder}" for folder in HEADER_FOLDERS] + [f"-I{DRIVER}"]
    sources = sorted(DRIVER.glob("*.cpp"))
    subprocess.run(["g++", "-std=c++17", "-Wall", "-fPIC", "-c", *headers, *sources], cwd=scratch, check=True)
    objects = sorted(scratch.glob("*.o"))

    torch_libraries = [packages / f"torch/lib/lib{name}.so" for name in TORCH_LIBRARIES]
    imported = _symbols("--dynamic", "--undefined-only", *torch_libraries)
    missing = imported - _symbols("--defined-only", *objects)
    stubbed = [name for name in missing if CUDA_FUNCTION.match(name) and not LEFT_TO_NVIDIA.search(name)]
    stubs = scratch / "stubs.c"
    stubs.write_text(STUB_DECLARATIONS + "".join(map(_stub, sorted(stubbed))))

    library = scratch / NAME
    link = ["g++", "-shared", "-fPIC", f"-Wl,-soname,{NAME}", "-o", library]
    subprocess.run([*link, *objects, "-x", "c", stubs, "-ldl"], check=True)
    return library


def _symbols(*arguments):
    listing = subprocess.check_output(["nm", "--portability", *arguments], text=True)
    return set(re.findall(r"^\w+", listing, re.MULTILINE))


def _stub(name):
    body = next(body for pattern, body in STUB_BODIES.items() if re.search(pattern, name))
    return f"int {name}(void** first) {{ {body} }}\n"
