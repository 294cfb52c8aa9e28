"""The build backend: maturin, after a step that puts the launcher among the wheel's scripts.

`pip wheel . --config-settings profile=dev` builds without release optimisation.
"""

import json
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import maturin  # type: ignore[import-untyped]

Settings = dict[str, str] | None

DATA = Path("python/wheel.data")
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


def _build_launcher(profile: str) -> str:
    if shutil.which("cargo") is None:
        raise SystemExit("building poprun-rs needs Rust: install it from https://rustup.rs")
    command = ["cargo", "build", "--locked", "--bin=poprun-rs", f"--profile={profile}"]
    report = subprocess.check_output([*command, "--message-format=json-render-diagnostics"])
    artifacts = (json.loads(line).get("executable") for line in report.splitlines())
    return str(next(filter(None, artifacts)))


def build_wheel(
    wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None
) -> str:
    settings = dict(config_settings or {})
    profile = settings.pop("profile", "release")
    arguments = settings.get("maturin.build-args", "")
    settings["maturin.build-args"] = f"--profile {profile} {arguments}"
    with _scripts() as scripts:
        shutil.copy(_build_launcher(profile), scripts / "poprun-rs")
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
