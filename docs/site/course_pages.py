"""A Sphinx extension that fits the repository's own files to the site, so that they need no MyST syntax."""

import json
import re
from pathlib import Path
from typing import Any

from docutils import nodes
from sphinx.application import Sphinx
from sphinx.util import logging

LOOK_UP = ["docs/glossary", "docs/old-rllib", "docs/errors"]
MAINTAINING = ["docs/architecture", "docs/writing-lessons", "docs/publishing"]

logger = logging.getLogger(__name__)


def setup(app: Sphinx) -> dict[str, Any]:
    app.add_config_value("lessons_folder", "", "env")
    app.add_source_suffix(".py", "myst-nb")  # An example is a page, so that links to its file resolve.
    app.connect("source-read", _fit)
    app.connect("doctree-read", _describe_pictures)
    return {"parallel_read_safe": True}


def _fit(app: Sphinx, name: str, source: list[str]) -> None:
    if name == app.config.root_doc:
        source[0] += _menu(app.env.found_docs, source[0])
    elif name.startswith("examples/"):
        source[0] = _listing(f"{Path(name).name}.py")
    elif name.startswith("notebooks/"):
        if app.config.lessons_folder:
            source[0] = Path(app.config.lessons_folder, f"{Path(name).name}.ipynb").read_text("utf-8-sig")
        _require_a_clean_run(name, json.loads(source[0]))
        # Jupyter's anchors keep a heading's capitals, and MyST's do not.
        source[0] = re.sub(r"\]\((\w+\.ipynb)?#[\w-]+\)", lambda link: link[0].lower(), source[0])


def _listing(file: str) -> str:
    """An example's page: the whole file, and a link that saves it."""
    return (
        f"# {file}\n\n"
        f"{{download}}`Download this file <{file}>`, or see [how to run it](../docs/examples.md).\n\n"
        f"```{{literalinclude}} {file}\n:language: python\n```\n"
    )


def _menu(pages: set[str], readme: str) -> str:
    """The sidebar. The manual comes in the order of the README's table, and then any page it leaves out."""
    listed = re.findall(r"^\| *\[[^]]*\]\((docs/[\w-]+)\.md\)", readme, re.MULTILINE)
    others = sorted(page for page in pages if re.fullmatch(r"docs/[\w-]+", page))
    notebooks = sorted(page for page in pages if page.startswith("notebooks/"))
    parts = {
        "Lessons": [page for page in notebooks if "_build_" not in page],
        "Builds": [page for page in notebooks if "_build_" in page],
        "Examples": sorted(page for page in pages if page.startswith("examples/")),
        "Manual": [page for page in dict.fromkeys(listed + others) if page not in LOOK_UP + MAINTAINING],
        "Look up": [*LOOK_UP, "docs/site/api"],
        "Maintaining": MAINTAINING,
    }
    return "".join(
        "\n".join(["\n", "```{toctree}", ":hidden:", f":caption: {caption}", *entries, "```"])
        for caption, entries in parts.items()
        if entries
    )


def _require_a_clean_run(name: str, notebook: dict[str, Any]) -> None:
    for number, cell in enumerate(notebook["cells"], 1):
        if cell["cell_type"] != "code":
            continue
        if cell["execution_count"] is None or any(out["output_type"] == "error" for out in cell["outputs"]):
            logger.warning(f"Cell {number} raised or was not run. Run the lesson again.", location=name)
            return


def _describe_pictures(app: Sphinx, page: nodes.document) -> None:
    """MyST-NB ignores an output's alt text. The teaching kit also gives it as the output's plain text."""
    for output in page.findall(nodes.container):
        if output.get("nb_element") == "mime_bundle":
            texts = [form.astext() for form in output.children if form["mime_type"] == "text/plain"]
            for image in output.findall(nodes.image):
                image["alt"] = "".join(texts)
