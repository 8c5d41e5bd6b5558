"""Builds the C library with cargo, and puts it in the package. Nothing links to Python or PyTorch.

GRADWIRE_FEATURES names the features, such as "cuda,mpi", or "" for none. Without it, the library
has CUDA if there is a toolkit.
"""

import json
import os
import shutil
import subprocess
from pathlib import Path

from setuptools import Distribution, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_py import build_py

ROOT = Path(__file__).resolve().parent.parent


def has_toolkit() -> bool:
    """Looks where build/toolkit.rs does."""
    names = ["CUDA_PATH", "CUDA_HOME", "CUDA_ROOT", "CUDA_TOOLKIT_ROOT_DIR"]
    homes = [*filter(None, map(os.environ.get, names)), "/usr/local/cuda", "/opt/cuda"]
    places = ["nvcc", *(f"{home}/bin/nvcc" for home in homes)]
    return bool(os.environ.get("NVCC")) or any(map(shutil.which, places))


def build_library() -> Path:
    if not (ROOT / "ffi/Cargo.toml").exists():
        raise SystemExit("gradwire builds from a whole checkout; run there: pip install ./python")
    if not shutil.which("cargo"):
        raise SystemExit("building gradwire needs cargo; install Rust from https://rustup.rs")
    features = os.environ.get("GRADWIRE_FEATURES", "cuda" if has_toolkit() else "")
    command = ["cargo", "build", "--locked", "--release", "--package", "gradwire-ffi"]
    command += ["--features", features, "--message-format", "json-render-diagnostics"]
    result = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True, check=False)
    if result.returncode:
        cure = '; to build without CUDA, set GRADWIRE_FEATURES=""' if "cuda" in features else ""
        raise SystemExit(f"cargo could not build gradwire, for the reason above{cure}")
    messages = map(json.loads, result.stdout.splitlines())
    files = (Path(name) for message in messages for name in message.get("filenames", []))
    return next(file for file in files if file.name == "libgradwire_ffi.so")


class BuildPackage(build_py):
    def run(self) -> None:
        super().run()
        # An editable install reads the package where it lies.
        folder = ROOT / "python" if self.editable_mode else Path(self.build_lib)
        library = folder / "gradwire/libgradwire.so"
        # A process may have the old one loaded, so that must not be written over.
        library.unlink(missing_ok=True)
        shutil.copy(build_library(), library)


class ForThisPlatform(Distribution):
    def has_ext_modules(self) -> bool:
        return True


class ForAnyPython(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


setup(distclass=ForThisPlatform, cmdclass={"build_py": BuildPackage, "bdist_wheel": ForAnyPython})
