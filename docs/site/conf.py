"""Sphinx's settings. The source folder is the repository, so a link that works there works on the site."""

import sys
from pathlib import Path

import rltutor

sys.path.insert(0, str(Path(__file__).parent))

project = "rltutor"
release = rltutor.__version__
extensions = [
    "myst_nb",
    "sphinx.ext.autodoc",
    "sphinx.ext.mathjax",
    "sphinx.ext.napoleon",
    "sphinx.ext.viewcode",
    "sphinx_copybutton",
    "sphinx-mathjax-offline",
    "api_pages",
    "course_pages",
]

root_doc = "README"
include_patterns = ["README.md", "docs", "docs/**", "notebooks", "notebooks/[0-9][0-9]_*.ipynb"]
include_patterns += ["examples", "examples/*.py"]
exclude_patterns = ["**/.*", "docs/site/*.py"]

myst_enable_extensions = ["dollarmath", "html_image"]
myst_dmath_double_inline = True
myst_heading_anchors = 4
nb_execution_mode = "off"
nb_merge_streams = True

default_role = "code"
autodoc_default_options = {"members": True, "member-order": "bysource"}
autodoc_inherit_docstrings = False
autodoc_preserve_defaults = True
maximum_signature_line_length = 90
napoleon_use_ivar = True
python_use_unqualified_type_names = True
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_title = "rltutor"
html_show_copyright = False
html_static_path = ["static"]
html_css_files = ["course.css"]
html_theme_options = {"top_of_page_buttons": []}
html_copy_source = False
copybutton_selector = ":not(.output) > div.highlight > pre"
