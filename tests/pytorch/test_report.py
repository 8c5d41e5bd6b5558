"""The report in headless Chromium, and a GPU's profile."""

import json
import os
import shutil
from collections import defaultdict

import pytest
from selenium import webdriver
from selenium.webdriver.common.by import By

import cases

HOSTILE = "</table><img src=x onerror=\"document.title='run'\"><script>alert(1)</script>&amp;'"
OFFLINE = "--disable-gpu --disable-quic --no-first-run --disable-background-networking"
OFFLINE += " --disable-component-update --disable-sync --disable-dev-shm-usage"


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    chromium, driver = shutil.which("chromium"), shutil.which("chromedriver")
    assert chromium, "run `scripts/setup chromium` to install Chromium"
    assert driver, "run `scripts/setup chromium` to install Chromium's driver"
    options = webdriver.ChromeOptions()
    options.binary_location = chromium
    flags = ["--headless", *OFFLINE.split(), f"--user-data-dir={tmp_path_factory.mktemp('user')}"]
    # Chromium's sandbox refuses root.
    for flag in [*flags, *(["--no-sandbox"] if os.geteuid() == 0 else [])]:
        options.add_argument(flag)
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as opened:
        yield opened


def show(browser, gradwire, width=1200):
    browser.set_window_size(width, 900)
    browser.get((gradwire.folder / "out/report.html").as_uri())
    # The page's policy would log anything that it tried to run or fetch.
    assert browser.get_log("browser") == []
    fits = "return document.documentElement.scrollWidth <= innerWidth"
    assert browser.execute_script(fits)
    return lambda selector: browser.find_elements(By.CSS_SELECTOR, selector)


def wide_layer(gradwire, name):
    layers = [cases.linear(1024) | {"name": name}, cases.linear(1)]
    return gradwire.model_file(cases.spec([4096], "mse", *layers))


def profile_wide_layer(gradwire, model):
    """A run whose findings name the layer. On a busy machine, a stall may hide it in one."""
    flags = {"model": model, "batch": 2, "lr": 1e-6, "optimizer": "sgd"}
    for _ in range(3):
        run = gradwire.run("train", **flags, ranks=2, sync="dense", steps=12, profile="out")
        if any("sends 17 MB" in it["message"] for it in run.summary["findings"]):
            return run
    pytest.fail(f"no wide layer in {run.summary['findings']}")


def test_the_report_leads_with_the_findings_and_plots_what_the_run_measured(browser, gradwire):
    run = profile_wide_layer(gradwire, wide_layer(gradwire, "wide"))
    find, summary = show(browser, gradwire), run.summary

    messages = [finding["message"] for finding in summary["findings"]]
    assert [it.text for it in find(".finding p")] == messages
    assert find("#verdict")[0].text == summary["another_rank"]["verdict"]
    tops = [find(f"#{it}")[0].rect["y"] for it in ["findings", "loss", "steps", "ranks", "layers"]]
    assert tops == sorted(tops)

    # The line is as high as the loss, and each bar as its step.
    (line,) = find("#loss .line")
    depths = [float(it.split()[1].removesuffix("h0")) for it in line.get_attribute("d").split("L")]
    low, high = min(run.losses), max(run.losses)
    drawn = [(max(depths) - depth) / (max(depths) - min(depths)) for depth in depths]
    assert drawn == pytest.approx([(it - low) / (high - low) for it in run.losses], abs=0.01)
    bars, apart = find("#steps g"), summary["first_steps"]["steps"]
    assert (len(bars), len(find("#steps g.apart"))) == (12, apart)
    assert all(bar.rect["height"] > 0 for bar in bars)

    def widths(row, cell=".bar"):
        bars = row.find_element(By.CSS_SELECTOR, cell).find_elements(By.TAG_NAME, "i")
        return defaultdict(float, {it.get_attribute("class"): it.rect["width"] for it in bars})

    rows = find("#ranks tr")[1:]
    assert len(rows) == 2
    for row, rank in zip(rows, summary["by_rank"], strict=True):
        bar, times = widths(row), rank["time_ms"]
        scale = sum(bar.values()) / sum(times.values())
        assert {it: bar[it] for it in times} == pytest.approx(
            {it: scale * ms for it, ms in times.items()}, abs=3
        )
    wide, head = find("#layers tr")[1:]
    assert (wide.text.split()[0], wide.text.endswith("17 MB")) == ("wide", True)
    assert widths(wide, ".bytes")["communication"] > 50 > widths(head, ".bytes")["communication"]


@pytest.mark.parametrize("width", [1200, 500])
def test_names_from_files_stay_text(browser, gradwire, width):
    model = wide_layer(gradwire, HOSTILE).rename(gradwire.folder / "<b>&lt;.toml")
    profile_wide_layer(gradwire, model)
    find = show(browser, gradwire, width)
    assert not find("img, script, h1 b")
    assert find("h1")[0].text == str(model)
    assert browser.title == f"{model}: gradwire profile"
    assert find("#layers bdi")[0].text == HOSTILE
    assert any(it.text.startswith(f"{HOSTILE} sends 17 MB") for it in find(".finding p"))
    events = json.loads((gradwire.folder / "out/trace.json").read_text())["traceEvents"]
    assert HOSTILE in {event["name"] for event in events}


def test_a_long_run_is_plotted_whole_and_its_last_steps_singly(browser, gradwire):
    model = gradwire.model_file(cases.spec([4], "mse", cases.linear(1)))
    gradwire.run("train", model=model, steps=3000, profile="out")
    find = show(browser, gradwire)
    assert find("#steps h2")[0].text == "Step times means of 8 steps"
    assert (len(find("#steps g")), len(find("#last-steps g"))) == (375, 120)


@pytest.mark.cuda
def test_a_gpu_times_each_layer_in_some_steps_and_exchanges_in_the_background(gpus):
    layers = [cases.linear(8), cases.linear(8), cases.linear(2)]
    model = gpus.gradwire.model_file(cases.spec([5], "cross_entropy", *layers))
    gradwire = gpus.simulated(gpus=2)
    run = gradwire.run("train", model=model, batch=2, ranks=2, steps=10, profile="out")
    for layer in run.summary["by_layer"]:
        assert min(layer["time_ms"]["compute"], layer["time_ms"]["update"], layer["bytes"]) > 0

    events = json.loads((gradwire.folder / "out/trace.json").read_text())["traceEvents"]
    tracks = {it["tid"]: it["args"]["name"] for it in events if it["name"] == "thread_name"}
    slices = [it for it in events if it["ph"] == "X"]
    detailed = {it["args"]["step"] for it in slices if it["name"] == "1"}
    assert detailed == {1, 2, 3, 4, 5, 9}
    places = {(it["cat"], tracks[it["tid"]]) for it in slices if it["cat"] != "waiting"}
    assert places == {
        ("step", "steps"),
        *((phase, "foreground") for phase in ["data", "compute"]),
        *((phase, "background") for phase in ["communication", "update"]),
    }
