"""The planner, the profiler and the trainer."""

import json
import math
import os
import re
import subprocess

import pytest
import torch
from safetensors.torch import load_file, save_file

from header import ROOT, CallError, Handle, ffi, lib, optimizer, tagged, text

MODEL = 'input = [6]\nloss = "mse"\nlayer = [{ name = "only", type = "linear", out_features = 2 }]'
MS = 1_000_000


def test_the_planner_sends_a_wide_layer_as_factors_when_it_is_told_to():
    planner, forecast, layer = Handle("planner"), tagged("forecast"), tagged("layer_plan")
    conv = tagged(
        "conv2d_desc", input_shape=[1, 3, 8, 8], out_channels=4, kernel_size=[3, 3], groups=1
    )
    conv.stride = conv.dilation = [1, 1]
    planner.add_conv2d("conv", conv, 0)
    planner.add_batch_norm("norm", tagged("batch_norm_desc", pixels=36, channels=4, eps=1e-5))
    planner.add_elementwise("relu", 0, 144)
    planner.add_linear("wide", 131072, 1024, 0)
    desc = tagged(
        "plan_desc", ranks=2, batch=2, flops_per_second=1e11, memory_bytes_per_second=1e10
    )
    desc.link_bytes_per_second, desc.link_latency_seconds = 1e8, 1e-5
    for sync, sent in [(lib.GW_SYNC_DENSE, 4 * 2**27), (lib.GW_SYNC_FACTORS, 4 * (131072 + 1024))]:
        desc.sync = sync
        planner.plan(desc, optimizer(), forecast)
        planner.layer(2, layer)
        assert (forecast.layers, text(layer.layer), layer.sync) == (3, "wide", sync)
        assert layer.bytes == pytest.approx(sent, rel=1e-6)
        assert forecast.step_seconds > forecast.communication_seconds >= sent / 1e8
    assert forecast.plain_step_seconds > 5 * forecast.step_seconds
    with pytest.raises(CallError, match="no layer 3"):
        planner.layer(3, layer)


def profiled(ranks, spans_of):
    """`spans_of(step, rank, label)` gives each span's phase, milliseconds, label and bytes."""
    profile, wide, bucket = Handle("profile"), ffi.new("gw_label *"), ffi.new("gw_label *")
    profile.start(ranks, lib.GW_AUDIENCE_PYTORCH)
    name = ffi.new("char[]", b"<wide>")
    layer = tagged("profile_layer", name=name, cheaper=lib.GW_SYNC_FACTORS, cheaper_bytes=500_000)
    profile.add_layer(layer, wide)
    profile.add_bucket([wide[0]], [1], 1, bucket)
    for number in range(17):
        steps = []
        for rank in range(ranks):
            spans, now = [], number * 1000 * MS
            for phase, ms, label, sent in spans_of(number, rank, bucket[0]):
                spans.append(
                    (now, now := now + ms * MS, sent, label, getattr(lib, f"GW_PHASE_{phase}"), 0)
                )
            steps.append((spans[0][0], now, 0, ffi.new("gw_span[]", spans), len(spans)))
        profile.add_step(number, math.nan, steps, ranks)
    analysis, finding = tagged("analysis"), tagged("finding")
    profile.analyze(analysis)
    assert (analysis.steps + analysis.first_steps, analysis.findings) == (17, 1)
    profile.finding(0, finding)
    return profile, analysis, finding


def test_the_profiler_gives_each_kind_of_finding_its_fields():
    sending = [("COMPUTE", 60, 0, 0), ("UPDATE", 10, 0, 0)]
    profile, analysis, it = profiled(
        2, lambda _, __, wide: [*sending, ("COMMUNICATION", 30, wide, 2**29)]
    )
    assert (text(it.kind), text(it.layer), it.share) == (
        "communication",
        "<wide>",
        pytest.approx(0.3),
    )
    assert "0.5 MB" in text(it.message)
    times = (
        analysis.step,
        analysis.compute,
        analysis.update,
        analysis.communication,
        analysis.waiting,
    )
    assert times == pytest.approx([0.1, 0.06, 0.01, 0.03, 0])
    words = ffi.new("char **")
    profile.report("a & b", None, "it failed", words)
    assert all(it in text(words[0]) for it in ["a &#38; b", "&#60;wide&#62;", "it failed"])
    profile.trace(words)
    assert (
        sum(event["ph"] == "X" for event in json.loads(text(words[0]))["traceEvents"]) == 17 * 2 * 4
    )

    def late(_, rank, __):
        return [("COMPUTE", 10 + 50 * rank, 0, 0), ("COMMUNICATION", 50 - 50 * rank, 0, 0)]

    profile, _, it = profiled(2, late)
    assert (text(it.kind), it.rank) == ("straggler", 1)
    profile, _, it = profiled(1, lambda step, *_: [("COMPUTE", 90 if step % 4 == 2 else 10, 0, 0)])
    assert (text(it.kind), it.period, text(it.phase)) == ("periodic_spike", 4, "compute")
    profile, _, it = profiled(1, lambda *_: [("REPLICATION", 20, 0, 777), ("COMPUTE", 80, 0, 0)])
    assert (text(it.kind), it.bytes, it.share) == ("replication", 777, pytest.approx(0.2))
    with pytest.raises(CallError, match="no label 9"):
        profile.add_bucket([9], [1], 1, ffi.new("gw_label *"))


@pytest.fixture
def trainer(tmp_path):
    torch.manual_seed(0)
    save_file({"x": torch.randn(8, 6), "y": torch.randn(8, 2)}, tmp_path / "data.safetensors")
    save_file(
        {"only.weight": torch.randn(2, 6), "only.bias": torch.randn(2)},
        tmp_path / "init.safetensors",
    )
    made = Handle("trainer")
    made.parse_model(MODEL, "mine.toml")
    for name in ("data", "init"):
        made.set(name, tmp_path / f"{name}.safetensors")
    return made


def observed(trainer, reply):
    events = []

    @ffi.callback("gw_observer")
    def observer(_, event):
        events.append((event.kind, event.step, event.loss, text(event.text)))
        return reply(event)

    trainer.observe(observer, None)
    trainer.train(None, summary := tagged("summary"))
    trainer.observe(None, None)
    return summary, events


def test_training_and_prediction_match_pytorch(trainer, tmp_path):
    options = {"steps": "3", "batch": "8", "lr": "0.1", "betas": "0.5, 0.9", "optimizer": "adamw"}
    options |= {
        "--weight-decay": "0.2",
        "no_shuffle": "true",
        "sync": "auto",
        "save": tmp_path / "saved",
    }
    for name, value in options.items():
        trainer.set(name, value)
    summary, events = observed(trainer, lambda _: lib.GW_CONTINUE)

    data, layer, losses = load_file(tmp_path / "data.safetensors"), torch.nn.Linear(6, 2), []
    layer.load_state_dict(
        {name[5:]: it for name, it in load_file(tmp_path / "init.safetensors").items()}
    )
    reference = torch.optim.AdamW(layer.parameters(), 0.1, (0.5, 0.9), weight_decay=0.2)
    for _ in range(3):
        reference.zero_grad()
        losses.append(torch.nn.functional.mse_loss(layer(data["x"]), data["y"]))
        losses[-1].backward()
        reference.step()
    steps = [loss for kind, _, loss, _ in events if kind == lib.GW_EVENT_STEP]
    assert steps == pytest.approx([loss.item() for loss in losses], rel=1e-5)
    assert (summary.steps, summary.layers, summary.is_stopped) == (3, 1, 0)

    trainer.set("init", tmp_path / "saved")
    trainer.set("out", tmp_path / "out.safetensors")
    trainer.predict(None, samples := ffi.new("size_t *"))
    assert samples[0] == 8
    torch.testing.assert_close(load_file(tmp_path / "out.safetensors")["output"], layer(data["x"]))


def test_an_observer_stops_or_fails_a_run(trainer, tmp_path):
    trainer.set("steps", "100000")
    with pytest.raises(CallError, match="observer failed the run"):
        observed(trainer, lambda _: lib.GW_FAIL)
    trainer.set("checkpoint", tmp_path / "checkpoints")
    trainer.set("checkpoint-every", "50000")
    summary, events = observed(
        trainer, lambda event: event.kind == lib.GW_EVENT_STEP and event.step == 2
    )
    assert summary.is_stopped
    assert 2 <= summary.steps < 100000
    assert events[-1][:2] == (lib.GW_EVENT_CHECKPOINT, summary.steps)
    assert events[-1][3].startswith(str(tmp_path / "checkpoints"))


def test_the_trainer_plans_for_more_ranks(trainer):
    for name, value in {"ranks": "4", "link-bandwidth": "1e6", "sync": "dense"}.items():
        trainer.set(name, value)
    trainer.plan(None, forecast := tagged("forecast"))
    trainer.layer(0, layer := tagged("layer_plan"))
    assert (forecast.layers, text(layer.layer), layer.sync) == (1, "only", lib.GW_SYNC_DENSE)
    assert forecast.communication_seconds >= forecast.sent_bytes / 1e6 > 0
    with pytest.raises(CallError, match="ranks is 4, but the group has 1"):
        trainer.train(None, tagged("summary"))


def test_mistakes_name_their_file_or_option(trainer):
    for words, call in {
        "mine.toml:1": lambda: trainer.parse_model("input = 3", "mine.toml"),
        'no option "rate"': lambda: trainer.set("rate", "1"),
        'steps cannot be "1,5"': lambda: trainer.set("steps", "1,5"),
        "needs the option out": lambda: trainer.predict(None, ffi.new("size_t *")),
    }.items():
        with pytest.raises(CallError, match=words):
            call()


def test_every_flag_of_the_command_is_an_option_that_the_header_lists():
    command = os.environ.get("GRADWIRE_BIN", ROOT / "target/debug/gradwire")
    helps = [
        subprocess.check_output([command, it, "--help"], text=True) for it in ("train", "predict")
    ]
    flags = set(re.findall(r"^ +--([\w-]+)", "".join(helps), re.MULTILINE))
    # The model has calls of its own, and the rest are the group's.
    flags -= {"model", "json", "algorithm", "transport", "timeout"}
    listed = (ROOT / "include/gradwire.h").read_text().partition("- Files:")[2].partition("*/")[0]
    assert len(flags) > 25
    for flag in flags:
        Handle("trainer").set(flag, None)
        assert flag in re.findall(r"[\w-]+", listed)
