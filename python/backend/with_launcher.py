"""The build backend: maturin, after a step that puts the launcher among the wheel's scripts.

It takes two settings, each given to pip as `--config-settings NAME=VALUE`:

- `manylinux=2_28` builds a wheel for any system with glibc 2.28 or later.
- `profile=dev` builds without release optimisation.
"""

import json
import os
import platform
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import maturin  # type: ignore[import-untyped]

Settings = dict[str, str] | None

DATA = Path("python/wheel.data")
ZIG_LINKER = Path(__file__).resolve().with_name("zig-linker")
ALIAS = '#!/bin/sh\nexec "$(dirname -- "$(readlink -f -- "$0")")/poprun-rs" "$@"\n'


@contextmanager
def _scripts() -> Iterator[Path]:
    """The folder lasts for one build, so that no wheel gets a stale launcher."""
    shutil.rmtree(DATA, ignore_errors=True)
    (DATA / "scripts").mkdir(parents=True)
    try:
        yield DATA / "scripts"
    finally:
        shutil.rmtree(DATA)


def _build_launcher(profile: str, linking: list[str]) -> str:
    if shutil.which("cargo") is None:
        raise SystemExit("building poprun-rs needs Rust: install it from https://rustup.rs")
    command = ["cargo", "rustc", "--locked", "--package=poprun-rs", "--bin=poprun-rs"]
    options = [f"--profile={profile}", "--message-format=json-render-diagnostics"]
    report = subprocess.check_output([*command, *options, *linking])
    artifacts = (json.loads(line).get("executable") for line in report.splitlines())
    return str(next(filter(None, artifacts)))


def _link_for_manylinux(version: str) -> list[str]:
    """Sets Zig up as the linker, and returns the arguments that make `cargo rustc` use it.

    Zig can link against an older glibc than this system has. The only C code is Zstandard's and
    ring's, which need nothing new of glibc. So only the last step of a build changes, and the
    crates that are already compiled are reused.
    """
    target = f"{platform.machine()}-linux-gnu.{version.replace('_', '.')}"
    os.environ["CARGO_ZIGBUILD_PYTHON_PATH"] = sys.executable
    # As an argument, the target is part of what Cargo compares to decide whether to link again.
    return ["--", f"-Clinker={ZIG_LINKER}", f"-Clink-args=-target {target}"]


def get_requires_for_build_wheel(config_settings: Settings = None) -> list[str]:
    return ["ziglang"] if "manylinux" in (config_settings or {}) else []


def build_wheel(
    wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None
) -> str:
    settings = dict(config_settings or {})
    profile = settings.pop("profile", "release")
    arguments = ["--profile", profile, *shlex.split(settings.get("maturin.build-args", ""))]
    linking = []
    if version := settings.pop("manylinux", None):
        linking = _link_for_manylinux(version)
        arguments += ["--compatibility", f"manylinux_{version}", *linking]
    settings["maturin.build-args"] = shlex.join(arguments)
    with _scripts() as scripts:
        shutil.copy(_build_launcher(profile, linking), scripts / "poprun-rs")
        (scripts / "poprun").write_text(ALIAS)
        (scripts / "poprun").chmod(0o755)
        return str(maturin.build_wheel(wheel_directory, settings, metadata_directory))


def prepare_metadata_for_build_wheel(
    metadata_directory: str, config_settings: Settings = None
) -> str:
    with _scripts():
        return str(maturin.prepare_metadata_for_build_wheel(metadata_directory, config_settings))


def build_sdist(sdist_directory: str, config_settings: Settings = None) -> str:
    with _scripts():
        return str(maturin.build_sdist(sdist_directory, config_settings))
