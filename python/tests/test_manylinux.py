"""The wheel under test installs on any system with glibc 2.28."""

import os
import re
import sys
import zipfile
from pathlib import Path

from support import run


def test_auditwheel_agrees_with_the_wheels_tag() -> None:
    wheel = os.environ["POPDIST_WHEEL"]
    assert "-manylinux_2_28_" in wheel
    report = " ".join(run(sys.executable, "-m", "auditwheel", "show", wheel).split())
    tag = re.search(r'consistent with the following platform tag: "manylinux_2_(\d+)_', report)
    assert tag and int(tag[1]) <= 28, report


def test_neither_the_extension_nor_the_launcher_needs_a_newer_glibc(tmp_path: Path) -> None:
    zipfile.ZipFile(os.environ["POPDIST_WHEEL"]).extractall(tmp_path)
    for pattern in "popdist/_core.*.so", "*.data/scripts/poprun-rs":
        (binary,) = tmp_path.glob(pattern)
        needed = re.findall(r"GLIBC_2\.(\d+)", run("readelf", "--version-info", binary))
        assert max(map(int, needed)) <= 28, binary
