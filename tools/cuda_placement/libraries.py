"""Installs onnxruntime-gpu, and builds do-nothing CUDA libraries for it."""

from __future__ import annotations

import os
import re
import subprocess
import sys
from pathlib import Path

from tools.benchmarks.measuring import ROOT

FOLDER = ROOT / "build" / "cuda"


def environment() -> dict[str, str]:
    """The variables under which Python imports onnxruntime-gpu, and that finds the libraries."""
    packages, libraries = FOLDER / "packages", FOLDER / "libraries"
    if not packages.exists():
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps"]
        subprocess.run([*pip, "--target", packages, "onnxruntime-gpu"], check=True)
    _build(packages / "onnxruntime" / "capi" / "libonnxruntime_providers_cuda.so", libraries)
    paths = {"PYTHONPATH": f"{packages}{os.pathsep}{ROOT}", "LD_LIBRARY_PATH": str(libraries)}
    return os.environ | paths


def _build(provider: Path, folder: Path) -> None:
    """One library for each that the provider needs, with every function that it takes from it."""
    folder.mkdir(exist_ok=True)
    table = subprocess.check_output(["readelf", "-W", "-d", "--dyn-syms", provider], text=True)
    imported = re.findall(r" UND (_*cu\w+)(?:@(\S+))?", table)
    for library in re.findall(r"Shared library: \[(libcu\S+)\]", table):
        # The driver's functions are the ones without a version.
        names = [name for name, owner in imported if (owner or "libcuda.so.1") == library]
        source = folder / f"{library}.c"
        source.write_text(
            "".join(f"__attribute__((weak)) int {n}() {{ return 0; }}\n" for n in names)
        )
        own = [Path(__file__).with_name("stubs.c")] if library.startswith("libcudart") else []
        link = f"-Wl,-soname,{library},--default-symver"
        subprocess.run(
            ["gcc", "-shared", "-fPIC", link, source, *own, "-o", folder / library], check=True
        )
