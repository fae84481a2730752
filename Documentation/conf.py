# SPDX-License-Identifier: GPL-2.0
"""Sphinx settings. The ABI pages need the kernel's kernel-doc extension."""

import os
import sys
from pathlib import Path

_cache: str = os.environ.get("HYPERTRACE_CACHE", str(Path.home() / ".cache/hypertrace"))
_linux: Path = Path(os.environ.setdefault("srctree", f"{_cache}/linux"))
sys.path.insert(0, str(_linux / "Documentation/sphinx"))
sys.dont_write_bytecode = True

project: str = "hypertrace_rs"
extensions: list[str] = ["kerneldoc"]
kerneldoc_srctree: str = str(Path(__file__).resolve().parent.parent)
primary_domain: str = "c"
highlight_language: str = "none"
html_show_copyright: bool = False
c_id_attributes: list[str] = ["__user"]
