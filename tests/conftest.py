import os
import shutil
import sys

import pytest
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

import rltutor

BROWSERS = ["chromium", "chromium-browser", "google-chrome", "chrome"]
QUIET_BROWSER = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost",
]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if {"ray_session", "run_session", "page"} & set(getattr(item, "fixturenames", ())):
            item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session")
def ray_session():
    rltutor.start()
    yield
    rltutor.stop()


@pytest.fixture
def build(ray_session):
    """`build(config)` gives an algorithm that is stopped when the test ends."""
    built = []

    def build(config):
        built.append(config.build_algo())
        return built[-1]

    yield build
    for algo in built:
        algo.stop()


class Notebook:
    """Call it with cells to run. It returns the text that the teaching kit last displayed."""

    def __init__(self, shell, folder):
        self.shell, self.folder, self.shown = shell, folder, []

    def __call__(self, *cells):
        for cell in cells:
            self.shell.run_cell(cell, store_history=False).raise_error()
        return self.shown[-1]["text/plain"] if self.shown else None

    def __getitem__(self, name):
        return self.shell.user_ns[name]


@pytest.fixture
def notebook(tmp_path, monkeypatch):
    """An IPython shell in a folder of its own, which keeps no history, as under nbval."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])
    notebook = Notebook(InteractiveShell.instance(config=Config(HistoryManager={"enabled": False})), tmp_path)
    for home in ("display", "exercise", "build"):
        monkeypatch.setattr(f"rltutor.teaching.{home}.display", lambda data, **_: notebook.shown.append(data))
    yield notebook
    notebook.shell.cleanup()
    InteractiveShell.clear_instance()


@pytest.fixture
def page():
    """A page in the Chromium on PATH, or in the one that RLTUTOR_BROWSER names."""
    names = [os.environ["RLTUTOR_BROWSER"]] if os.environ.get("RLTUTOR_BROWSER") else BROWSERS
    executable = next(filter(None, map(shutil.which, names)), None)
    if executable is None:
        give_up = pytest.fail if os.environ.get("RLTUTOR_NEED_BROWSER") == "1" else pytest.skip
        give_up(f"Found no {' or '.join(names)}. Install Chromium, or set RLTUTOR_BROWSER to its path.")
    from playwright.sync_api import sync_playwright

    # Not shared between tests: Playwright keeps an event loop running, which others would trip over.
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=executable, args=QUIET_BROWSER)
        yield browser.new_page(viewport={"width": 1280, "height": 900})
        browser.close()
