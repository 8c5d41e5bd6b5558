"""The installed libraries, and the examples built against them outside the checkout."""

import os
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

from header import FUNCTIONS, LIBRARY, ROOT

STRICT = ["-Wall", "-Wextra", "-Werror", "-pedantic"]
LANGUAGES = {"c99": ["cc", "-std=c99"], "c++17": ["c++", "-std=c++17", "-x", "c++"]}


def run(*command, **options):
    words = [str(word) for word in command]
    ended = subprocess.run(words, capture_output=True, text=True, timeout=3600, **options)
    assert ended.returncode == 0, ended.stdout + ended.stderr
    return ended.stdout


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    """It has been moved since it was installed, and has the examples in it."""
    folder = tmp_path_factory.mktemp("c")
    run(ROOT / "scripts/install-c", "--from", LIBRARY.parent, "first place", cwd=folder)
    moved = (folder / "first place").rename(folder / "prefix")
    shutil.copytree(ROOT / "examples/c", moved / "examples")
    return moved


def build(prefix, source, language, package, *flags):
    env = os.environ | {"PKG_CONFIG_PATH": str(prefix / "lib/pkgconfig")}
    found = shlex.split(run("pkg-config", "--cflags", "--libs", package, env=env))
    program = prefix / f"{Path(source).stem}-{language}-{package}"
    sources = source, "-x", "none", "-o", program
    run(*LANGUAGES[language], *STRICT, *sources, *found, *flags, cwd=prefix / "examples")
    assert ("libgradwire.so.0" in run("objdump", "-p", program)) == (package == "gradwire")
    return program


@pytest.mark.parametrize("package", ["gradwire", "gradwire-static"])
@pytest.mark.parametrize("language", LANGUAGES)
@pytest.mark.parametrize("example", ["train.c", "all_reduce.c"])
def test_an_example_runs_clean_under_address_sanitizer(prefix, example, language, package):
    flags = "-fsanitize=address", f"-Wl,-rpath,{prefix}/lib"
    assert run(build(prefix, example, language, package, *flags), cwd=prefix)


def test_the_examples_build_with_cmake(prefix):
    run("cmake", "-S", "examples", "-B", "build", f"-DCMAKE_PREFIX_PATH={prefix}", cwd=prefix)
    run("cmake", "--build", "build", "--parallel", 2, cwd=prefix)
    for name in ["train", "all_reduce", "train_static", "all_reduce_static"]:
        assert run(prefix / "build" / name, cwd=prefix)


def test_both_libraries_expose_every_name_that_they_ever_did_and_no_other(prefix):
    promised = (ROOT / "ffi/exports.txt").read_text().split()
    assert sorted(FUNCTIONS) == promised
    for flag, library in [("--dynamic", "libgradwire.so"), ("--extern-only", "libgradwire.a")]:
        lines = run("nm", "--defined-only", flag, prefix / "lib" / library).splitlines()
        assert sorted(line.split()[2] for line in lines if len(line.split()) == 3) == promised
    assert "SONAME libgradwire.so.0" in " ".join(
        run("objdump", "-p", prefix / "lib/libgradwire.so").split()
    )


OTHER = """
#[unsafe(no_mangle)]
pub extern "C" fn other_catches() -> bool {
    std::panic::catch_unwind(|| std::panic::resume_unwind(Box::new(vec![1; 9]))).is_err()
}
"""
BOTH = """
#include <gradwire.h>
#include <stdbool.h>
bool other_catches(void);
int main(void) {
    float a[] = {1, 2}, b[] = {3, 4}, c = 0, state[2] = {0};
    size_t shape[] = {1, 3, 8, 8}, bytes;
    gw_gemm_desc gemm = gw_gemm_init(1, 1, 2);
    gw_conv2d_desc conv = gw_conv2d_init(shape, 5, 3);
    gw_batch_norm_desc norm = gw_batch_norm_init(4, 2);
    gw_optimizer_desc adam = gw_optimizer_init(GW_OPTIMIZER_ADAM);
    gw_output result = gw_out(&c, 1, GW_DTYPE_F32);
    gw_trained tensor = {result, gw_in(a, 1, GW_DTYPE_F32), gw_out(state, 2, GW_DTYPE_F32)};
    gw_device *cpu = gw_device_new();
    return gw_device_open_cpu(cpu, 2) || !other_catches() ||
           gw_gemm(cpu, &gemm, gw_in(a, 2, GW_DTYPE_F32), gw_in(b, 2, GW_DTYPE_F32), result) ||
           c != 11 || gw_update(cpu, &adam, &tensor, 1) || c > 10.9991f || c < 10.9989f ||
           gw_conv2d_output_shape(cpu, &conv, shape) || shape[1] != 5 || shape[3] != 6 ||
           gw_batch_norm_workspace(cpu, &norm, &bytes) || gw_device_free(cpu);
}
"""


@pytest.mark.parametrize("flags", [[], ["-Clto=fat", "-O"]])
def test_the_archive_links_beside_another_rust_archive(prefix, tmp_path, flags):
    (tmp_path / "other.rs").write_text(OTHER)
    (tmp_path / "both.c").write_text(BOTH)
    run("rustc", "--edition=2024", "--crate-type=staticlib", *flags, "other.rs", cwd=tmp_path)
    run(
        build(
            prefix,
            tmp_path / "both.c",
            "c99",
            "gradwire-static",
            tmp_path / "libother.a",
            "-lpthread",
        )
    )


@pytest.mark.cuda
@pytest.mark.parametrize("language", LANGUAGES)
def test_a_program_that_calls_the_driver_itself_runs_the_archives_kernels(prefix, language):
    simulate = ROOT / "scripts/simulate"
    driver = run(simulate, "printenv", "GRADWIRE_SIM_LIBRARY").strip()
    toolkit = Path(run(ROOT / "scripts/with-cuda", "printenv", "NVCC").strip()).resolve().parents[1]
    flags = "-isystem", toolkit / "include", driver, "-fsanitize=address"
    program = build(prefix, "cuda.c", language, "gradwire-static", *flags)
    # The program has the driver's own functions, and not the archive's stand-ins for them.
    assert " U cuInit" in run("nm", "--dynamic", program)
    assert run(simulate, program) == "160 results are right\n"


@pytest.mark.slow
def test_the_installer_builds_for_itself(tmp_path):
    features = [f"--{it}" for it in os.environ.get("GRADWIRE_FEATURES", "").split(",") if it]
    run(ROOT / "scripts/install-c", *features, tmp_path)
    shutil.copytree(ROOT / "examples/c", tmp_path / "examples")
    for example in ("train.c", "all_reduce.c"):
        assert run(build(tmp_path, example, "c99", "gradwire-static"), cwd=tmp_path)
