#!/usr/bin/env python3
"""Compile the CUDA kernels to the PTX that Siskin embeds, and check that it assembles.

Needs no GPU, only NVIDIA's compiler from PyPI:

    pip install nvidia-cuda-nvrtc-cu12==12.2.140 nvidia-cuda-nvcc-cu12==12.2.140

The compiler is an old one because a driver refuses PTX that is newer than itself.
"""

import argparse
import ctypes
import re
import subprocess
import sys
import sysconfig
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

CRATE = Path(__file__).resolve().parent.parent / "crates/cuda"
NVIDIA = Path(sysconfig.get_path("purelib")) / "nvidia"
# Turing. The driver compiles this for any later card.
ARCHITECTURE = 75

GGML = "Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS MXFP4"
GGML += " Q2_0 IQ1_S IQ1_M IQ2_XXS IQ2_XS IQ2_S IQ3_XXS IQ3_S NVFP4"
FORMATS = {
    **{f"ggml_{name.lower()}": name for name in GGML.split()},
    **{f"affine_{bits}": f"Affine<{bits}>" for bits in (2, 3, 4, 5, 6, 8)},
    **{
        f"{form.lower()}_{kind.lower()}": f"{form}<{kind}>"
        for form in ("Floats", "Transposed")
        for kind in ("F32", "F16", "BF16")
    },
    "mxfp4": "Mxfp4",
    "fp8": "Fp8",
}
MODULES = ["layers", *FORMATS]


def source_of(name: str) -> Path:
    return CRATE / "kernels" / ("matmul.cu" if name in FORMATS else "layers.cu")


def compile_module(name: str) -> bytes:
    nvrtc = ctypes.CDLL(str(NVIDIA / "cuda_nvrtc/lib/libnvrtc.so.12"))
    source = source_of(name)
    options = [f"-arch=compute_{ARCHITECTURE}", "-std=c++17", f"-I{source.parent}"]
    options += ["-default-device", f"-DFORMAT={FORMATS.get(name)}"]
    program = ctypes.c_void_p()
    nvrtc.nvrtcCreateProgram(
        ctypes.byref(program), source.read_bytes(), source.name.encode(), 0, None, None
    )

    def output(what: str) -> bytes:
        size = ctypes.c_size_t()
        getattr(nvrtc, f"nvrtcGet{what}Size")(program, ctypes.byref(size))
        text = ctypes.create_string_buffer(size.value)
        getattr(nvrtc, f"nvrtcGet{what}")(program, text)
        return text.value

    arguments = (ctypes.c_char_p * len(options))(*(option.encode() for option in options))
    if nvrtc.nvrtcCompileProgram(program, len(options), arguments) or output("ProgramLog"):
        raise RuntimeError(output("ProgramLog").decode())
    return output("PTX")


def for_hopper(ptx: bytes) -> bytes:
    """With every instruction that a later card gains, as the crate's target.rs makes it."""
    ptx = re.sub(rb"(?m)^// from sm_\d+: |^.*// before sm_\d+", b"", ptx)
    return ptx.replace(b".target sm_%d" % ARCHITECTURE, b".target sm_90")


def build(name: str) -> bytes:
    """The compiler accepts some things that a driver then refuses, so this assembles it too."""
    ptx = compile_module(name)
    with tempfile.TemporaryDirectory() as folder:
        for architecture, text in [(ARCHITECTURE, ptx), (90, for_hopper(ptx))]:
            (Path(folder) / "module.ptx").write_bytes(text)
            assembler = NVIDIA / "cuda_nvcc/bin/ptxas"
            command = [str(assembler), f"-arch=sm_{architecture}", "-Werror", "module.ptx"]
            subprocess.run(command, cwd=folder, check=True)
    return ptx


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--check", action="store_true", help="fail if the committed PTX is stale")
    check = parser.parse_args().check
    with ProcessPoolExecutor() as pool:
        for module, built in zip(MODULES, pool.map(build, MODULES), strict=True):
            path = CRATE / "ptx" / f"{module}.ptx"
            if not check:
                path.write_bytes(built)
            elif path.read_bytes() != built:
                sys.exit(f"{path} is stale. Run scripts/make_ptx.py.")
