"""scripts/check-launches, on reports that are good but for one thing."""

import json
import subprocess
import sys
from pathlib import Path
from typing import Any

import pytest

SCRIPT = Path(__file__).parents[2] / "scripts" / "check-launches"
GEMM, ELEMENTS = "gemm_bf16_kn", "conv_forward_elements"
HOPPER = "gemm_hopper_bf16_kk_wide"
Record = dict[str, Any]


def run(
    kernel: str = GEMM,
    ptx: int = 80,
    *,
    trips: int = 5,
    barriers: int = 5,
    mma: int = 64,
    async_copies: int = 10,
    loads: int = 10,
    extra_sectors: int = 0,
    load_conflicts: int = 0,
    store_conflicts: int = 0,
) -> Record:
    totals = {
        "barriers": barriers,
        "mma": mma,
        "async_copies": async_copies,
        "global_loads": {"requests": loads, "cost": 160 + extra_sectors, "least": 160},
        "shared_loads": {"requests": 20, "cost": 80 + load_conflicts, "least": 80},
        "shared_stores": {"requests": 10, "cost": 40 + store_conflicts, "least": 40},
    }
    wasteful = [{"opcode": "ldmatrix", "line": 7}] if load_conflicts else []
    loop = {"most_trips": trips, "totals": totals, "wasteful": wasteful}
    return {"event": "run", "kernel": kernel, "ptx": ptx, "main_loop": loop}


def shipped(kernel: str, ptx: int = 80) -> Record:
    return {"event": "module", "kernels": {str(ptx): [kernel]}}


def hopper_run(*, wgmma: int = 8, **shape: Any) -> Record:
    record = run(HOPPER, 90, **{"trips": 7, **shape})
    return record | {"totals": record["main_loop"]["totals"] | {"wgmma": wgmma, "box_copies": 4}}


def check(
    folder: Path, *records: Record, flag: str = "--table"
) -> subprocess.CompletedProcess[str]:
    """Each record goes in a file of its own, as if from another process."""
    for number, record in enumerate(records):
        (folder / f"{number}.jsonl").write_text(json.dumps(record) + "\n")
    command = [sys.executable, str(SCRIPT), flag, str(folder)]
    return subprocess.run(command, capture_output=True, text=True)


def test_good_reports_pass(tmp_path: Path) -> None:
    result = check(
        tmp_path,
        {"event": "module", "kernels": {"75": ["conv_dgrad_f32_wide"], "80": [GEMM, "convert"]}},
        run(),
        # Ragged and short cases may stand beside the one that shows the kernel's pattern.
        run(extra_sectors=80),
        run(trips=1),
        # An empty K leaves only the epilogue's loop.
        run(trips=16, barriers=0, mma=0, async_copies=0),
        run("conv_dgrad_f32_wide", 75, mma=0, async_copies=0),
        {**run("convert"), "main_loop": None},
    )
    assert (result.returncode, result.stderr) == (0, "")
    assert "compute_80: all 2 kernels ran; the 1 pipelined" in result.stdout
    assert f"{GEMM} 80 3 5 0 1.000" in " ".join(result.stdout.split())


@pytest.mark.parametrize(
    ("records", "message"),
    [
        ([run(), shipped("convert")], "convert (compute_80): it never ran"),
        ([run(), shipped("all_reduce_ring")], "all_reduce_ring (compute_80): it never ran"),
        ([run(), shipped(GEMM, 75)], f"{GEMM} (compute_75): it never ran"),
        ([{"event": "launch", "kernel": GEMM, "ptx": 80}], "it never ran"),
        ([run(), run(load_conflicts=3)], "3 bank conflicts in one run (ldmatrix at PTX line 7)"),
        ([run(store_conflicts=1)], "1 bank conflicts"),
        ([run(), shipped("gemm_thin"), run("gemm_thin", load_conflicts=2)], "2 bank conflicts"),
        ([run(extra_sectors=16)], "1.100 times the sectors"),
        ([run(extra_sectors=160), run(loads=160)], "2.000 times the sectors"),
        ([run(), shipped(ELEMENTS), run(ELEMENTS, extra_sectors=48)], "1.300 times the sectors"),
        ([run(), shipped(ELEMENTS), run(ELEMENTS, trips=4)], "more than 4 K tiles"),
        ([run(loads=160)], "too few rows"),
        ([run(trips=4)], "no block ran over 4 K tiles"),
        ([run(trips=2), run(trips=16, barriers=0)], "no block ran over 2 K tiles"),
        ([run(), shipped(HOPPER, 90)], f"{HOPPER} (compute_90): it never ran"),
        ([run(), shipped(HOPPER, 90), hopper_run(store_conflicts=2)], "2 bank conflicts"),
        ([run(), shipped(HOPPER, 90), hopper_run(wgmma=0)], "both wgmma and"),
        ([run(), shipped(HOPPER, 90), hopper_run(trips=6)], "over 6 K tiles"),
        ([run(), shipped(HOPPER, 90), hopper_run(extra_sectors=1)], "the fewest sectors"),
        ([run(mma=0)], "does not use tensor cores"),
        ([run(async_copies=0)], "does not use cp.async"),
        ([{**run(), "main_loop": None}], "no run had a main loop"),
        ([run(), {"event": "fault", "message": "a race"}], "a fault was reported: a race"),
    ],
)
def test_each_shortfall_fails(tmp_path: Path, records: list[Record], message: str) -> None:
    result = check(tmp_path, shipped(GEMM), *records)
    assert result.returncode == 1
    assert message in result.stderr
    assert "1 failed" in result.stderr


@pytest.mark.parametrize(
    ("records", "status", "message"),
    [
        ([], 2, "has no reports"),
        ([{"event": "run"}], 2, "0.jsonl:1: not a line of a report"),
        ([shipped("convert"), run("convert")], 1, "no process loaded the pipelined kernels"),
    ],
)
def test_no_evidence_fails(
    tmp_path: Path, records: list[Record], status: int, message: str
) -> None:
    result = check(tmp_path, *records)
    assert result.returncode == status
    assert message in result.stderr


def test_the_hopper_gemm_can_be_required(tmp_path: Path) -> None:
    records = [shipped(GEMM), run()]
    assert "no process loaded the Hopper" in check(tmp_path, *records, flag="--hopper").stderr
    result = check(tmp_path, *records, shipped(HOPPER, 90), hopper_run(), flag="--hopper")
    assert (result.returncode, result.stderr) == (0, "")
