"""gw.profile with no group."""

import pickle
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, Dataset

import gradwire
import gradwire.torch as gw
from gradwire import _abi
from gradwire.torch._timeline import Timeline


def only(profile, kind):
    [finding] = [it for it in profile.findings if it["kind"] == kind]
    return finding


def test_a_period_is_found_over_several_modules(tmp_path):
    first, second = nn.Sequential(nn.Linear(2, 2)), nn.Sequential(nn.Linear(2, 2))
    with gw.profile(first, **{"<b>": second}) as profile:
        for step in range(26):
            loss = second(first(torch.ones(2))).sum()
            time.sleep(0.3 if step % 4 == 0 else 0.01)
            loss.backward()
            profile.step(loss)
        assert only(profile, "periodic_spike")["period"] == 4
    assert only(profile, "periodic_spike")["phase"] == "compute"
    profile.save(tmp_path)
    page = (tmp_path / "report.html").read_text()
    assert "Sequential.0" in page
    assert "&#60;b&#62;.0" in page
    assert sorted(file.name for file in tmp_path.iterdir()) == ["report.html", "trace.json"]


class Slow(Dataset):
    def __len__(self):
        return 12

    def __getitem__(self, _):
        time.sleep(0.03)
        return torch.ones(2)


def test_a_loader_is_timed_in_the_midst_of_a_step():
    model, batches = nn.Linear(2, 2), iter(DataLoader(Slow()))
    with gw.profile(model) as profile:
        for _ in range(6):
            (model(torch.ones(2)) + model(next(batches))).sum().backward()
            profile.step()
    assert only(profile, "data")


def test_data_parallel_reports_the_weights_that_it_sends_again(monkeypatch):
    """With no GPU, it replicates only when it is told to, and a pause stands in for the copies."""
    model = nn.DataParallel(nn.Linear(1000, 250))
    monkeypatch.setattr(nn.DataParallel, "replicate", lambda *_: time.sleep(0.01))
    with gw.profile(model) as profile:
        for _ in range(5):
            loss = model(torch.ones(1, 1000)).sum()
            model.replicate(model.module, [0, 1, 2])
            loss.backward()
            profile.step()
    finding = only(profile, "replication")
    assert finding["bytes"] == 2 * 4 * 1001 * 250
    assert "gw.DistributedDataParallel" in finding["message"]


def test_a_loop_that_fails_leaves_pytorch_as_it_was_and_a_report(tmp_path):
    def watched():
        return torch.save, torch.autograd.backward, dist.all_reduce, nn.Module.zero_grad

    def fail():
        with profile:
            for step in range(3):
                model(torch.ones(2) * (1 / (2 - step)))
                profile.step()

    model, before = nn.Linear(2, 2), watched()
    profile = gw.profile(model)
    with pytest.raises(ZeroDivisionError):
        fail()
    assert watched() == before
    assert not nn.modules.module._has_any_global_hook()
    profile.save(tmp_path)
    assert "ended with ZeroDivisionError" in (tmp_path / "report.html").read_text()


def test_a_model_that_is_saved_in_the_block_has_nothing_of_the_profile():
    model = nn.Sequential(nn.Linear(2, 2))
    with gw.profile(model):
        assert b"gradwire" not in pickle.dumps(model)


def test_a_compiled_model_is_timed_whole():
    model = torch.compile(nn.Linear(2, 2), backend="eager", fullgraph=True)
    model(torch.ones(2))
    with gw.profile(model) as profile:
        for _ in range(5):
            time.sleep(0.05)
            model(torch.ones(2)).sum().backward()
            profile.step()
    assert only(profile, "data")


def test_mistakes_name_their_cure():
    model = nn.Linear(2, 2)
    with pytest.raises(gradwire.InputError, match="one or more modules"):
        gw.profile("model")
    with pytest.raises(gradwire.Error, match="inside the block"):
        gw.profile(model).step()
    with gw.profile(model) as profile, pytest.raises(gradwire.Error, match="one at a time"):
        gw.profile(model).__enter__()
    with pytest.raises(gradwire.Error, match=r"call profile.step\(\)"):
        profile.save("nowhere")


@pytest.mark.parametrize(
    ("lost", "times"), [(0, [10, 20, 60, 5]), (40, [10, 10, 30, 45]), (999, [10, 0, 0, 85])]
)
def test_time_that_an_exchange_took_from_computation_is_its_own(lost, times, monkeypatch):
    clock = iter([0, 0, 0, 10, 30, 90, 95])
    monkeypatch.setattr(Timeline, "_now", lambda _: next(clock))
    timeline = Timeline(torch.device("cpu"), {})
    timeline.start_step()
    for phase in (_abi.PHASE_DATA, _abi.PHASE_COMPUTE, _abi.PHASE_COMPUTE):
        timeline.switch(phase)
    timeline.start_sending([], 4, lost)
    timeline.end_step(0.0)
    [step] = timeline.take_steps(waits=False)
    assert [span.end - span.start for span in step.spans] == times
    assert step.spans[-1].phase == _abi.PHASE_COMMUNICATION
