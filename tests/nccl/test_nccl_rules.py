"""The stand-in NCCL: for each rule, a program that breaks it, and most often one that keeps it."""

import os
import subprocess
import sys
import textwrap
from collections.abc import Iterator
from pathlib import Path

import pytest

HERE = Path(__file__).parent
SIMULATE = [sys.executable, str(HERE.parents[1] / "scripts" / "simulate"), "--gpus", "3", "--nccl"]
Result = subprocess.CompletedProcess[str]


def simulate(*arguments: str, **variables: str) -> Result:
    env = {name: value for name, value in os.environ.items() if not name.startswith("NCCL_")}
    command = [*SIMULATE, *arguments]
    return subprocess.run(command, env=env | variables, capture_output=True, text=True, timeout=300)


def program(source: str, *flags: str, **variables: str) -> Result:
    source = "from libnccl import *\n" + textwrap.dedent(source)
    path = f"{HERE}:{HERE.parent / 'simulator'}"
    return simulate(*flags, sys.executable, "-c", source, PYTHONPATH=path, **variables)


def output(result: Result) -> str:
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout.strip()


def fault(result: Result) -> str:
    """The first fault, which alone failed the run."""
    assert result.returncode == 1
    assert "Traceback" not in result.stderr
    return result.stderr.splitlines()[-1].partition(": NCCL: ")[2]


@pytest.fixture(scope="module", autouse=True)
def _build_once() -> Iterator[None]:
    libraries = output(simulate("printenv", "GRADWIRE_SIM_LIBRARY", "GRADWIRE_NCCL")).splitlines()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GRADWIRE_SIM_LIBRARY", libraries[0])
        patch.setenv("GRADWIRE_SIM_NCCL_LIBRARY", libraries[1])
        yield


def test_a_careful_program_gets_its_sum_and_ends_in_order() -> None:
    source = """
        ranks = join(0, 1, 2)
        print(reduce(ranks))
        print([nccl.ncclCommFinalize(rank.comm) for rank in ranks], settle(*ranks))
        print([nccl.ncclCommDestroy(rank.comm) for rank in ranks])
        print(hasattr(nccl, "ncclAlltoAll"))
    """
    assert output(program(source)) == "[6.0, 6.0, 6.0]\n[7, 7, 7] [0, 0, 0]\n[0, 0, 0]\nFalse"


def test_partial_sums_are_rounded_and_an_average_is_not_a_division() -> None:
    # An f32's upper half is a bf16. In f32, 5 × (1/3) is not 5/3.
    source = """
        ranks = join(0, 1, 2)
        for rank, value in zip(ranks, [1, 1, 256]):
            rank.upload([value] * 4)
        print(reduce(ranks, 8, BF16)[0])
        for rank, value in zip(ranks, [0, 0, 5]):
            rank.upload([value] * 4)
        print(f"{reduce(ranks, op=AVERAGE)[0] - c_float(5 / 3).value:.0e}")
    """
    assert output(program(source)) == "256.0\n1e-07"


def test_two_ranks_on_one_gpu_are_refused() -> None:
    assert output(program("print(settle(*join(0, 1, 0)))")) == "[5, 5, 5]"


def test_a_call_is_not_on_its_stream_until_a_poll_says_so() -> None:
    source = """
        ranks = join(0, 1)
        print([rank.all_reduce() for rank in ranks], [rank.download()[0] for rank in ranks])
        launch(*ranks)
        print([rank.download()[0] for rank in ranks])
    """
    assert output(program(source)) == "[7, 7] [1.0, 2.0]\n[3.0, 3.0]"


def test_sends_and_receives_meet_in_one_group() -> None:
    source = """
        ranks = join(0, 1)
        for rank in ranks:
            with group():
                rank.send(1 - rank.rank), rank.receive(1 - rank.rank)
        launch(*ranks)
        print([rank.download() for rank in ranks])
    """
    assert output(program(source)) == "[[1.0, 1.0, 2.0, 2.0], [2.0, 2.0, 1.0, 1.0]]"


# Two communicators on GPU 0, each with a call that waits for a rank that has gone.
STRANDED = """
first, second = join(0, 1), join(0, 2)
abort(first[1], second[1])
for rank in first[0], second[0]:
    rank.all_reduce()
    launch(rank)
"""
ORDERED = {"NCCL_LAUNCH_ORDER_IMPLICIT": "1"}


def test_a_lost_peer_is_awaited_until_the_abort() -> None:
    source = """
time.sleep(0.3)
print(first[0].start_stream(), first[0].state())
abort(first[0], second[0])
print(first[0].download()[0], second[0].download()[0])
"""
    assert output(program(STRANDED + source, **ORDERED)) == "False 0\nnan nan"


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("abort(first[0]); abort(second[0])", "abort them inside one group"),
        ("nccl.ncclCommDestroy(first[0].comm)", "abort it instead"),
        ("", "every live rank must abort"),
    ],
)
def test_other_ways_to_leave_a_lost_peer_are_faults(source: str, words: str) -> None:
    assert words in fault(program(STRANDED + source, **ORDERED))


# The second communicator's call is started first. Only an order between them stops it.
CONCURRENT = """
first, second = join(0, 1), join(0, 2)
first[0].all_reduce(), first[1].all_reduce()
settle(*first)
{between}
second[0].all_reduce(), second[1].all_reduce()
launch(*second, first[1])
print(second[0].download()[0], first[0].download()[0])
"""
EVENT = """
cuda.cuCtxSetCurrent(first[0].context)
event = made("cuEventCreate", 2)
cuda.cuEventRecord(event, first[0].stream), cuda.cuStreamWaitEvent(second[0].stream, event, 0)
"""


def test_concurrent_communicators_need_an_order() -> None:
    assert "put an event between them" in fault(program(CONCURRENT.format(between="")))
    assert output(program(CONCURRENT.format(between=EVENT))) == "3.0 3.0"
    assert output(program(CONCURRENT.format(between=""), **ORDERED)) == "3.0 3.0"


def test_broken_peer_access_must_be_turned_off_before_the_first_communicator() -> None:
    attempt = "print(reduce(join(0, 1)) == [3, 3])\n"
    turn_off = "os.environ['NCCL_P2P_DISABLE'] = '1'\n"
    assert output(program(attempt + turn_off + attempt, "--peer", "broken")) == "False\nFalse"
    assert output(program(turn_off + attempt, "--peer", "broken")) == "True"


BROKEN_RULES = {
    "not the 128 bytes": """
        unique = new_id()
        unique.bytes[127] ^= 1
        Rank(unique, 0, 1, 0, config())
    """,
    "NCCL_CONFIG_INITIALIZER": "Rank(new_id(), 0, 1, 0, Config())",
    "a blocking communicator was aborted": "abort(Rank(new_id(), 0, 1, 0, config(blocking=True)))",
    "poll ncclCommGetAsyncError first": """
        (rank,) = join(0)
        rank.all_reduce(), rank.all_reduce()
    """,
    "not a live communicator": """
        (rank,) = join(0)
        abort(rank), rank.all_reduce()
    """,
    "after ncclCommFinalize": """
        (rank,) = join(0)
        nccl.ncclCommFinalize(rank.comm), settle(rank), rank.all_reduce()
    """,
    "not in place": """
        (rank,) = join(0)
        later = c_uint64(rank.data.value + 4)
        nccl.ncclAllGather(rank.data, later, c_size_t(2), F32, rank.comm, rank.stream)
    """,
    "counts must match": """
        ranks = join(0, 1)
        for rank in ranks:
            count = c_size_t(1 + rank.rank)
            share = c_uint64(rank.data.value + 4 * rank.rank * count.value)
            nccl.ncclAllGather(share, rank.data, count, F32, rank.comm, rank.stream)
        launch(*ranks)
        until(lambda: all(rank.state() for rank in ranks))
        abort(*ranks)
    """,
    "must be in one group": """
        ranks = join(0, 1)
        for rank in ranks:
            rank.send(1 - rank.rank), settle(rank), rank.receive(1 - rank.rank)
        launch(*ranks)
        until(lambda: all(rank.state() for rank in ranks))
        abort(*ranks)
    """,
    "another thread was inside NCCL": """
        import threading
        (idle,), unique = join(2), new_id()
        thread = threading.Thread(target=Rank, args=(unique, 0, 2, 0, config(blocking=True)))
        thread.start()
        name = int.from_bytes(bytes(unique.bytes[:8]), "little")
        until(lambda: os.path.exists(f"/tmp/gradwire-sim-nccl-{name:016x}-0"))
        abort(idle)
        settle(Rank(unique, 1, 2, 1, config()))
        thread.join()
    """,
}


@pytest.mark.parametrize("words", BROKEN_RULES)
def test_a_broken_rule_is_a_fault(words: str) -> None:
    assert words in fault(program(BROKEN_RULES[words]))
