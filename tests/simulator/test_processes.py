"""Simulated GPUs in several processes: IPC handles, shared host memory, and how a process ends."""

import json
from pathlib import Path

import pytest
from simulation import output, program

# This process has GPU 0 and a zeroed word, whose handle the other one holds.
EXPORTED = """
        start()
        word = zeroed()
        other = Process({variables})
        other.do(f"start({device}); handle = Handle.from_buffer_copy({{bytes(export(word))}})")
"""


def exported(source: str, device: int = 1, variables: str = "") -> str:
    return EXPORTED.format(device=device, variables=variables) + source


def test_a_kernel_waits_for_that_of_another_process(tmp_path: Path) -> None:
    source = """
        launch("spin", c_uint64(word))
        print(cuda.cuStreamQuery(None))
        other.do("launch('signal', c_uint64(opened(handle))); cuda.cuCtxSynchronize()")
        print(download(word))
    """
    flags = ["--gpus", "2", "--delays", "3", "--report", str(tmp_path)]
    assert output(program(exported(source), *flags)) == "600\n1"
    lines = [line for path in tmp_path.iterdir() for line in path.read_text().splitlines()]
    runs = {run["kernel"]: run for run in map(json.loads, lines) if run["event"] == "run"}
    assert (runs["spin"]["device"], runs["signal"]["device"]) == (0, 1)
    assert runs["signal"]["links"] == [{"gpu": 0, "stored": 0, "loaded": 0, "flags": 4}]


STORE_THROUGH_HANDLE = """
        print(code := other.get("try_open(handle)"))
        if code == "0":
            other.do("store(7, opened(handle)); cuda.cuCtxSynchronize()")
        print(download(word))
"""


@pytest.mark.parametrize(
    ("peer", "device", "visible", "expected"),
    [
        ("on", 1, "0,1", "0 7"),
        ("denied", 1, "0,1", "217 0"),
        ("broken", 1, "0,1", "0 0"),
        # Two processes on one GPU need no link.
        ("denied", 0, "0,1", "0 7"),
        ("broken", 1, "1,0", "0 7"),
        # The other process does not see the GPU of the handle.
        ("on", 0, "1", "201 0"),
    ],
)
def test_a_handle_needs_a_link_to_a_visible_gpu(
    peer: str, device: int, visible: str, expected: str
) -> None:
    source = exported(STORE_THROUGH_HANDLE, device, f"CUDA_VISIBLE_DEVICES={visible!r}")
    assert output(program(source, "--gpus", "2", "--peer", peer)).split() == expected.split()


def test_gpus_are_told_apart_by_uuid_and_hosts_share_no_handles() -> None:
    source = """
        print(other.get("uuid(0)") == uuid(1) != uuid(0))
        rename = "import socket; socket.sethostname('elsewhere')"
        far = Process("unshare", "--map-root-user", "--uts")
        far.do(f"{rename}; start(); handle = Handle.from_buffer_copy({bytes(export(word))})")
        print(far.get("uuid(0)") in (uuid(0), uuid(1)), far.get("try_open(handle)"))
    """
    source = exported(source, 0, "CUDA_VISIBLE_DEVICES='1'")
    assert output(program(source, "--gpus", "2")) == "True\nFalse 400"


CLOSE = "other.do('assert cuda.cuIpcCloseMemHandle(c_uint64(at)) == 0')"


@pytest.mark.parametrize(
    ("ending", "is_open"),
    [
        ("pass", True),
        (CLOSE, True),
        (f"{CLOSE}; {CLOSE}", False),
        ("other.do('cuda.cuDevicePrimaryCtxRelease_v2(1)')", False),
        ("other.kill()", False),
    ],
)
def test_an_owner_frees_only_what_no_live_process_has_open(ending: str, is_open: bool) -> None:
    source = f"""
        other.do("at = opened(handle); assert opened(handle) == at")
        {ending}
        print(cuda.cuMemFree_v2(c_uint64(word)))
    """
    result = program(exported(source), "--gpus", "2")
    assert (result.returncode, result.stdout) == (is_open, f"{is_open:d}\n")
    assert ("still has its IPC handle open" in result.stderr) == is_open


def test_imported_memory_outlives_its_owner_but_its_handle_does_not() -> None:
    source = """
        start()
        other = Process()
        other.do("start(1); words = zeroed(), zeroed()")
        texts = [other.get(f"bytes(export(words[{index}])).hex()") for index in (0, 1)]
        kept, late = (Handle.from_buffer_copy(bytes.fromhex(text)) for text in texts)
        at = opened(kept)
        other.kill()
        store(5, at)
        print(download(at), cuda.cuIpcCloseMemHandle(c_uint64(at)), try_open(late))
    """
    assert output(program(source, "--gpus", "2")) == "5 0 400"


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("try_open(export(zeroed()))", "cannot open its own IPC handle"),
        ("try_open(Handle())", "this is not an IPC handle"),
        ("cuda.cuIpcGetMemHandle(byref(Handle()), c_uint64(allocate(8) + 4))", "no allocation"),
        ("cuda.cuIpcCloseMemHandle(c_uint64(allocate(4)))", "no IPC handle is open"),
        ("cuda.cuMemHostRegister_v2(None, c_size_t(4), 0)", "pointer or size is invalid"),
        (
            "call = CFUNCTYPE(None, c_void_p)(lambda _: cuda.cuCtxSynchronize() and None); "
            "cuda.cuLaunchHostFunc(None, call, None); cuda.cuCtxSynchronize()",
            "a host function calls CUDA",
        ),
    ],
)
def test_a_broken_rule_is_a_fault(source: str, message: str) -> None:
    result = program(f"start(); {source}; print('fine')")
    assert (result.returncode, result.stdout) == (1, "fine\n")
    assert message in result.stderr


def test_gpus_without_peer_access_meet_in_registered_host_memory() -> None:
    source = """
        import os
        start()
        file = os.memfd_create("flag")
        os.ftruncate(file, 4096)
        path = f"/proc/{os.getpid()}/fd/{file}"
        launch("spin", c_uint64(registered(path)))
        print(cuda.cuStreamQuery(None))
        other = Process()
        other.do(f"start(1); launch('signal', c_uint64(registered({path!r})))")
        print(other.get("cuda.cuCtxSynchronize()"), cuda.cuCtxSynchronize())
    """
    assert output(program(source, "--gpus", "2", "--peer", "denied", "--serial")) == "600\n0 0"
    source = "start(); print(cuda.cuMemHostRegister_v2(create_string_buffer(8), c_size_t(8), 0))"
    assert output(program(source, "--register", "denied")) == "801"


def test_a_kernel_that_spins_is_a_fault_at_exit_but_not_when_killed() -> None:
    spin = "start(); word = zeroed(); export(word); launch('spin', c_uint64(word))"
    result = program(spin)
    assert result.returncode == 1
    assert "still spins as its context or process ends" in result.stderr
    assert "kernel spin" in result.stderr

    source = f"other = Process(); other.do({spin!r}); print(other.get('cuda.cuStreamQuery(None)'))"
    assert output(program(source + "; other.kill()")) == "600"


def test_a_forked_child_has_no_driver_and_exits() -> None:
    source = """
        import os
        start()
        store(1, at := allocate(4))
        if (child := os.fork()) == 0:
            CDLL(None).exit(cuda.cuCtxSynchronize())
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), download(at))
    """
    assert output(program(source)) == "3 1"


def test_an_importer_no_longer_counts_once_its_death_shows_at_all() -> None:
    """A dying process loses its locks one by one, and a program may be watching the first."""
    source = """
        import fcntl, os
        start()
        # Of two files, one opened before the import and one after it, either may close first.
        for watched in (0, 1):
            word, other, marks = zeroed(), Process(), [os.memfd_create("mark") for _ in range(2)]
            paths = [f"/proc/{os.getpid()}/fd/{mark}" for mark in marks]
            mark = "fcntl.flock(os.open({!r}, os.O_RDWR), fcntl.LOCK_EX)".format
            # Giving back a large file takes a while.
            delay = "os.posix_fallocate(os.memfd_create('large'), 0, 64 << 20)"
            other.do(f"import fcntl, os; start(1); {mark(paths[0])}; {delay}")
            other.do(f"opened(Handle.from_buffer_copy({bytes(export(word))}))")
            other.do(f"{delay}; {mark(paths[1])}")
            other.child.kill()
            fcntl.flock(marks[watched], fcntl.LOCK_EX)
            print(cuda.cuMemFree_v2(c_uint64(word)))
    """
    assert output(program(source, "--gpus", "2")) == "0\n0"
