"""`scripts/compare` reports what its runs gave. Made-up runs stand in for them here."""

import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from comparison import deepbench, peers, rows, second_rank
from comparison.page import PAGE, Section, verdict
from comparison.programs import ROOT, WARMUP_STEPS, Event
from comparison.second_rank import ONE, TORCH_ONE, TORCH_TWO, TWO, Result, Side

(BEGIN, END), PLOT = second_rank.SECTION.marks, second_rank.SECTION.plot


def run(side: Side, ms: float) -> list[Event]:
    summary = {"event": "summary", "peak_rss_mib": 1024}
    if not side.sync:
        return [summary | {"median_ms": ms}]
    summary |= {
        "time_ms": dict.fromkeys(second_rank.PHASES, ms / 4),
        "sent_bytes_per_step": 20e6,
        "plan": [{"layer": "wide", "sync": "shard"}],
    }
    return [*({"event": "step", "ms": it} for it in [9999] * WARMUP_STEPS + [ms]), summary]


def results(two_ranks_ms: float) -> second_rank.Results:
    times = {ONE: 400, TWO: two_ranks_ms, TORCH_ONE: 600, TORCH_TWO: 1200}
    return {
        side: Result.of(side, [run(side, times.get(side, 800) * load) for load in (2, 1, 0.9)])
        for side in second_rank.SIDES
    }


def test_a_new_table_replaces_the_last_and_a_miss_is_told(tmp_path: Path) -> None:
    page = tmp_path / PAGE
    page.write_text(f"Before.\n{BEGIN}\n{END}\nAfter.\n")
    assert not second_rank.publish(tmp_path, results(two_ranks_ms=440), steps=1)
    assert "| Two ranks over one | 1.82× | at least 1.9×, MISSED |" in page.read_text()

    assert second_rank.publish(tmp_path, results(two_ranks_ms=400), steps=1)
    text = page.read_text()
    assert text.startswith(f"Before.\n{BEGIN}\n")
    assert text.endswith(f"\n{END}\nAfter.\n")
    assert "MISSED" not in text
    assert "| gradwire, 2 ranks, auto | 5.00 | 400 (360 to 800) | 100 |" in text
    assert "| Two ranks over PyTorch's DDP | 3.00× |" in text

    bars = ElementTree.parse(tmp_path / PLOT).findall("{*}rect[@class='default']")
    one, two, *_ = (float(bar.attrib["width"]) for bar in bars)
    assert two == pytest.approx(2 * one, abs=0.2)


def test_a_page_without_marks_is_refused_before_any_timing(tmp_path: Path) -> None:
    (tmp_path / PAGE).write_text("\n".join([*peers.SECTION.marks, END, BEGIN]))
    command = [sys.executable, ROOT / "scripts/compare", "--docs", tmp_path]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert result.returncode == 1
    assert f"no place for the table; add the lines {BEGIN}" in result.stderr


def test_the_docs_have_a_place_for_every_section() -> None:
    for name in ["peers", "second-rank", "pytorch", "deepbench"]:
        assert all(Section(name).around(ROOT / "docs"))


def timed(row: rows.Row, ratios: list[float]) -> peers.Result:
    ours = [{"median_ms": 100.0, "gflops": 50.0}] * len(ratios)
    return peers.Result(row, ours, [{"median_ms": 100 * ratio} for ratio in ratios])


def test_rows_give_their_share_of_the_peak_that_bounds_them(tmp_path: Path) -> None:
    (tmp_path / PAGE).write_text("\n".join(peers.SECTION.marks))
    peaks = {
        (kind, n): n * (1e11 if kind == "f32" else 1e10) for kind in peers.PEAKS for n in (1, 2)
    }
    every = rows.all_rows()
    peers.publish(
        tmp_path, every, [timed(it, [2, 1, 1.2]) for it in every if not it.is_bf16], peaks
    )
    text = (tmp_path / PAGE).read_text()
    ending = "PyTorch | 120 | 1.20× | 1.00 to 2.00 |"
    assert f"| GEMM 512×512×512, f32 | 2 | 100 | 25% of f32 | {ending} 1.0×, met |" in text
    assert f"| GEMM 4×1024×131072, f32 | 1 | 100 | 54% of read | {ending} 1.0×, met |" in text
    assert f"| VGG19's convs, f32 | 1 | 100 | 50% of f32 | {ending} 1.3×, MISSED |" in text
    assert "| VGG19's step, bf16 | 1 |  |  |  |  |  |  | 1.2×, not measured |" in text
    plot = ElementTree.parse(tmp_path / peers.SECTION.plot)
    assert [len(plot.findall(f"{{*}}rect[@class='{it}']")) for it in ("default", "peer")] == [8, 12]


def test_shapes_are_drawn_from_the_small_training_problems_alone(tmp_path: Path) -> None:
    def header(name: str, training: list[str]) -> None:
        listed = ",\n".join(f"std::make_tuple({it})" for it in training)
        other = "std::make_tuple(" + ", ".join(["7"] * 11) + ")"
        text = f"training_set = {{\n{listed}\n}};\ninference_set = {{ {other} }};"
        (tmp_path / f"code/kernels/{name}_problems.h").write_text(text)

    with pytest.raises(SystemExit, match="takes a clone"):
        deepbench.draw(tmp_path)
    (tmp_path / "code/kernels").mkdir(parents=True)
    gemms = [f"{m}, 2, 3, {it}, false" for m in range(1, 31) for it in ("true", "false")]
    header("gemm", [*gemms, "5000, 5000, 1000, false, false"])
    header("conv", [f"9, 8, 4, {n}, 5, 3, 2, 1, 0, 2, 2" for n in range(1, 61)])
    gemms, convs = deepbench.draw(tmp_path)
    assert gemms == [(m, 2, 3) for m in range(1, 31)]
    assert len(set(convs)) == 30
    assert deepbench.draw(tmp_path)[1] == convs
    assert deepbench.conv_flops((9, 8, 4, 1, 5, 3, 2, 1, 0, 2, 2)) == 2 * (5 * 4) * 5 * (4 * 3 * 2)

    measured = [timed(deepbench.conv(it, tmp_path, 1), [1.0]) for it in convs]
    slow = timed(rows.gemm((1, 2, 3), "f32", 1, 0.7), [0.5])
    text = deepbench.section([[slow, *measured[1:], *measured]] * 2)
    assert "| 30 GEMMs | 2 | 0.50× | 1.00× | 1.00× | GEMM 1×2×3, f32 | 0.7×, MISSED |" in text
    assert text.count("0.7×, met") == 2


def test_a_miss_that_rounds_to_its_target_says_how_small_it_is():
    verdicts = [verdict(ratio, 1.1) for ratio in (1.1, 1.097, 1.09)]
    assert verdicts == ["1.1×, met", "1.1×, MISSED by under 0.01", "1.1×, MISSED"]
