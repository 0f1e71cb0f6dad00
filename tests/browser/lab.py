"""A learner's path through real JupyterLab, in headless Chromium. Run by `make test-browser`.

LESSONS is a pattern for the lessons to take, such as "*". SCREENSHOTS names a folder for pictures.
"""

import os
import re
import secrets
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import nbformat
import pytest
from playwright.sync_api import expect, sync_playwright

from extautograd.resources import NOTEBOOKS

LESSONS = sorted(NOTEBOOKS.glob(f"{os.environ.get('LESSONS', '02*')}.ipynb"))
PATIENCE = 300_000  # In ms. A lesson may have C++ to compile.
WINDOW = {"width": 1250, "height": 2000}
OFFLINE = """
c.LabApp.check_for_updates_class = "jupyterlab.NeverCheckForUpdate"
c.LabApp.extension_manager = "readonly"
c.LabApp.news_url = None
c.LabApp.expose_app_in_browser = True
c.ServerApp.port_retries = 0
"""
COLOURS = "spans => [...new Set(spans.map(span => getComputedStyle(span).color))]"
SETTINGS = {
    "notebook-extension/tracker": '{"windowingMode": "none"}',  # Draw cells that are out of view.
    "apputils-extension/notification": '{"fetchNews": "false"}',
}
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    """`make lab`, on loopback, with settings of its own."""
    home, token = tmp_path_factory.mktemp("lab"), secrets.token_hex(16)
    (home / "jupyter_lab_config.py").write_text(OFFLINE)
    for name, text in SETTINGS.items():
        file = home / f"lab/user-settings/@jupyterlab/{name}.jupyterlab-settings"
        file.parent.mkdir(parents=True)
        file.write_text(text)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = shlex.join([str(home / "course"), "--no-browser", f"--port={port}"])
    command = ["make", "-C", NOTEBOOKS.parent, "lab", "VENV=", f"ARGS={options}"]
    environment = {**os.environ, "JUPYTER_CONFIG_DIR": str(home), "JUPYTER_TOKEN": token}
    environment["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    with subprocess.Popen(command, env=environment, start_new_session=True) as lab:
        try:
            while not listening(port):
                assert lab.poll() is None, "JupyterLab did not start."
                time.sleep(0.2)
            yield f"http://127.0.0.1:{port}/lab/tree/{{}}?reset&token={token}"
        finally:
            if lab.poll() is None:
                os.killpg(lab.pid, signal.SIGTERM)


def listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture
def page():
    names = os.environ.get("CHROMIUM", "chromium"), "chromium-browser", "google-chrome"
    browser = next(filter(None, map(shutil.which, names)), None)
    assert browser, "Install Chromium, or name it in CHROMIUM."
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=browser, args=QUIET).new_page()
        page.set_viewport_size(WINDOW)
        page.route(lambda url: not url.startswith("http://127.0.0.1:"), lambda route: route.abort())
        yield page


def answer(page, cells, index, source):
    """Type into an exercise, run it and its grader, and return the grader's cell."""
    cells.nth(index).locator(".cm-content").click()
    page.keyboard.press("ControlOrMeta+A")
    page.keyboard.insert_text(source)
    page.keyboard.press("Shift+Enter")
    expect(cells.nth(index + 1)).to_contain_class("jp-mod-active")
    page.keyboard.press("Shift+Enter")
    return cells.nth(index + 1)


@pytest.mark.parametrize("path", LESSONS, ids=lambda path: path.stem)
def test_run_all_then_get_an_exercise_wrong_and_right(page, address, path):
    stored = nbformat.read(path, as_version=4).cells
    code = [i for i, cell in enumerate(stored) if cell.cell_type == "code"]
    exercise = next(i for i in code if "exercise" in stored[i].metadata.get("tags", []))
    page.goto(address.format(path.name))
    cells = page.locator(".jp-NotebookPanel:visible .jp-Cell")
    expect(cells).to_have_count(len(stored), timeout=PATIENCE)
    expect(page.locator("#jp-main-statusbar")).to_contain_text("Idle", timeout=PATIENCE)

    page.evaluate("jupyterapp.commands.execute('notebook:clear-all-cell-outputs')")
    page.locator(".lm-MenuBar-item", has_text="Run").click()
    page.locator(".lm-Menu-item[data-command='runmenu:run-all']").click()
    expect(cells.nth(code[-1])).to_contain_text("not attempted yet", timeout=PATIENCE)
    expect(
        page.locator("[data-mime-type='application/vnd.jupyter.error'], mjx-merror")
    ).to_have_count(0)
    assert page.locator(".jp-RenderedImage img").count() >= 2
    listings = cells.locator("code[class^='language-c']")
    assert listings.count() >= sum("show_cpp(" in stored[i].source for i in code)
    for listing in listings.all():
        assert len(listing.locator("span").evaluate_all(COLOURS)) > 2, "The C++ is not in colour."

    name = f"{path.name[:2]}.{stored[exercise].id}"
    file = NOTEBOOKS / "solutions" / f"{name.replace('.', '_')}.py"
    given = stored[exercise + 1].source.rpartition(",")[2].strip(" )")
    verdict = answer(page, cells, exercise, f"{given} = lambda *args: 0")
    expect(verdict).to_contain_text(f"{name}: wrong.", timeout=PATIENCE)
    verdict = answer(page, cells, exercise, file.read_text())
    expect(verdict).to_contain_text(f"{name}: passed.", timeout=PATIENCE)

    if folder := os.environ.get("SCREENSHOTS"):
        height = sum(cell.bounding_box()["height"] for cell in cells.all())
        page.set_viewport_size({**WINDOW, "height": int(height) + 600})
        cells.first.scroll_into_view_if_needed()
        page.locator(".jp-NotebookPanel:visible").screenshot(path=Path(folder, f"{path.stem}.png"))
        page.set_viewport_size(WINDOW)

    for folded in (cells.nth(i) for i in code if "show_cpp(" in stored[i].source):
        folded.locator(".jp-Placeholder-content").click()
        expect(folded.locator(".cm-content")).to_be_visible()

    # The links, in this copied-out course: to a solution, and on from the recap.
    current = page.locator("#jp-main-dock-panel .lm-TabBar-tab.lm-mod-current")
    cells.nth(exercise - 1).get_by_role("link", name="Solution").click()
    expect(current).to_contain_text(file.name)
    page.locator("#jp-main-dock-panel .lm-TabBar-tab", has_text=path.name).click()
    cells.last.get_by_role("link").last.click()
    expect(current).to_contain_text(re.findall(r"\((\w+\.ipynb)\)", stored[-1].source)[-1])
    page.evaluate("jupyterapp.serviceManager.sessions.shutdownAll()")
