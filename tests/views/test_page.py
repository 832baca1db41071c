"""The page, in a real Chromium."""

import json
import os
import shutil
import subprocess

import onnx
import pytest
from playwright.sync_api import expect, sync_playwright

from service.page import EXAMPLES
from tests.servers import serving
from tests.support.gradients import parse

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="Chromium is not installed")
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM)


@pytest.fixture
def page(browser):
    with browser.new_context(permissions=["clipboard-read", "clipboard-write"]) as context:
        page, faults = context.new_page(), []
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda message: "Content Security" in message.text and faults.append(message.text))
        yield page
    assert faults == []


def connections(page):
    """The BwdGraphInfo's rows, once it is up to date."""
    expect(page.locator("#result:not(.stale)")).to_be_visible()
    return [row.split("\t") for row in page.locator("#connections tr").all_inner_texts()]


def download(page, button, folder):
    with page.expect_download() as started:
        page.get_by_role("button", name=button).click()
    started.value.save_as(path := folder / started.value.suggested_filename)
    return path


def run_copied_command(page, folder, **variables):
    page.get_by_role("button", name="Copy").click()
    command = page.evaluate("navigator.clipboard.readText()")
    env = os.environ | {"no_proxy": "*"} | variables
    return json.loads(subprocess.run(command, shell=True, cwd=folder, env=env, capture_output=True, check=True).stdout)


def test_choosing_tensors_and_a_strategy_and_taking_the_result(page, server, tmp_path):
    hosts = set()
    page.on("request", lambda request: hosts.add(request.url.removeprefix("blob:").split("/")[2]))
    page.goto(server.url)
    assert ["Fwd", "h"] in [row[1:] for row in connections(page)]
    page.locator("#required input[value=x]").uncheck()
    page.locator("#curve .point").last.click()
    rows = connections(page)
    expect(page.locator("#strategy")).to_have_value("Budgeted")
    assert ["Fwd", "h"] not in [row[1:] for row in rows]
    assert [name for place, _, name in rows if place.startswith("output")] == ["w1", "w2"]

    backward = onnx.load(download(page, "bwd.onnx", tmp_path))
    assert [output.name for output in backward.graph.output] == ["Gradient___w1", "Gradient___w2"]
    info = json.loads(download(page, "info.json", tmp_path).read_text())
    download(page, "Download the example", tmp_path)
    assert run_copied_command(page, tmp_path)["bwdGraphInfo"] == info["bwdGraphInfo"]

    for name in list(EXAMPLES)[1:]:
        page.select_option("#example", f"{name}.onnxtxt")
        page.select_option("#strategy", "RecomputeMinimal")
        expect(page.locator("#graph-id")).to_have_text(f"{name}_bwd")
        assert page.locator("#picture").evaluate("image => image.decode().then(() => image.naturalWidth)") > 200
    assert hosts == {server.url.split("/")[2]}


def test_a_dropped_model_with_awkward_names_behind_a_token(page, tmp_path):
    name, path = "<img src=x onerror=alert(1)>'; $(id)", tmp_path / "it's; a model.onnx"
    model = parse("g (float[2] x) => (float[2] y) { y = Sin(x) }")
    model.graph.input[0].name = model.graph.node[0].input[0] = name
    onnx.save(model, path)
    with serving(token="sesame") as server:
        page.goto(server.url)
        expect(page.get_by_role("alert")).to_contain_text("needs its token")
        page.fill("#token", "sesame")
        page.press("#token", "Enter")
        assert connections(page)

        page.set_input_files("#file", {"name": "broken.onnx", "mimeType": "", "buffer": b"not a model"})
        expect(page.get_by_role("alert")).to_contain_text("ONNX")
        drop = """([name, bytes]) => {
            const dataTransfer = new DataTransfer();
            dataTransfer.items.add(new File([new Uint8Array(bytes)], name));
            document.dispatchEvent(new DragEvent("drop", { dataTransfer }));
        }"""
        page.evaluate(drop, [path.name, list(path.read_bytes())])
        assert connections(page)[-1] == ["output 0", "FwdGrad", name]
        assert page.locator("img").count() == 1 and "sesame" not in page.inner_text("#curl")
        reply = run_copied_command(page, tmp_path, GRADSTITCH_TOKEN="sesame")
        assert reply["bwdGraphInfo"]["expectedOutputs"] == [{"fwdId": name, "type": "FwdGrad"}]
