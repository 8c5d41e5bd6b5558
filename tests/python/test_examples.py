import json

import pytest
from transformers import BertConfig, BertModel, BertTokenizer

from groups import ROOT, run, torchrun


def example(name, *flags):
    ended = run([*torchrun(2), ROOT / f"python/examples/{name}.py", "--device", "cpu", *flags])
    assert ended.returncode == 0, ended.stderr
    return json.loads(ended.stdout.splitlines()[-1])


def found(summary, kind, field):
    return [it[field] for it in summary["findings"] if it["kind"] == kind]


def test_a_small_discriminator_learns_as_under_pytorch():
    ours, theirs = (
        example("discriminator", "--side", 64, "--steps", 4, *it) for it in ([], ["--stock"])
    )
    assert ours["factors"] == ["classifier.0"]
    assert ours["losses"] == pytest.approx(theirs["losses"], rel=1e-5)


def test_the_gan_trains_and_writes_its_report(tmp_path):
    summary = example("gan", "--steps", 2, "--profile", tmp_path)
    assert all(0 < loss < 10 for loss in summary["losses"])
    assert "critic.wide" in (tmp_path / "report.html").read_text()


def test_a_tiny_bert_trains(tmp_path):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "dull", "clever"]
    BertTokenizer({word: at for at, word in enumerate(words)}).save_pretrained(tmp_path)
    sizes = {"hidden_size": 8, "num_attention_heads": 2, "intermediate_size": 8}
    BertModel(BertConfig(vocab_size=7, num_hidden_layers=1, **sizes)).save_pretrained(tmp_path)
    losses = example("bert", "--model", tmp_path, "--steps", 2)["losses"]
    assert losses == pytest.approx([0.693] * 2, abs=0.02)


@pytest.mark.slow
def test_the_profile_names_the_linear_layer_under_pytorchs_wrapper():
    summary = example("discriminator", "--stock", "--steps", 8)
    assert found(summary, "communication", "layer")[:1] == ["classifier.0"], summary
    assert "gw.DistributedDataParallel" in found(summary, "communication", "message")[0]


@pytest.mark.slow
@pytest.mark.parametrize("flags", [["--stock"], [], ["--frozen"]])
def test_the_profile_names_the_straggler_in_bert(flags):
    summary = example("bert", "--steps", 8, *flags)
    assert found(summary, "straggler", "rank") == [1], summary


@pytest.mark.slow
def test_the_profile_finds_period_4_in_the_gan():
    summary = example("gan", "--steps", 80)
    assert found(summary, "periodic_spike", "period") == [4], summary
