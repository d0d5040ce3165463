"""What can be told about the image without building it."""

import re
import shutil
import tomllib

import image
import pytest
from support import ROOT, run


def test_the_build_context_has_all_that_cargo_reads(tmp_path):
    ignored, *kept = re.findall(r"^[^#\n].*", (ROOT / ".dockerignore").read_text(), re.MULTILINE)
    assert ignored == "*"
    for name in (it.removeprefix("!") for it in kept):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        if (ROOT / name).is_dir():
            shutil.copytree(ROOT / name, tmp_path / name, symlinks=True)
        else:
            shutil.copy(ROOT / name, tmp_path / name)

    needed = []
    for member in tomllib.loads((tmp_path / "Cargo.toml").read_text())["workspace"]["members"]:
        manifest = tomllib.loads((tmp_path / member / "Cargo.toml").read_text())
        targets = manifest.get("bin", []) + manifest.get("test", [])
        needed += [tmp_path / member / it.get("path", "src") for it in targets]
    for source in tmp_path.rglob("*.rs"):
        crate, *_ = source.relative_to(tmp_path).parts
        if crate not in ("fuzz", "tests"):
            included = re.findall(r'include_\w+!\("(.+?)"\)', source.read_text())
            needed += [source.parent / it.replace("$CARGO_MANIFEST_DIR", str(tmp_path / crate)) for it in included]
    assert any(it.suffix == ".sql" for it in needed)
    assert [it for it in needed if not it.exists()] == []


def test_the_builder_has_the_rust_that_the_workspace_names():
    version = tomllib.loads((ROOT / "Cargo.toml").read_text())["workspace"]["package"]["rust-version"]
    assert f"FROM rust:{version}-" in (ROOT / "deploy/Dockerfile").read_text()


@pytest.mark.parametrize("target", ["minimal", "stdio"])
def test_a_target_runs_as_a_numbered_user_under_an_init(target):
    stage = image.stages()[target]
    assert dict(stage)["USER"] == "65532:65532"
    assert dict(stage)["ENTRYPOINT"] == '["tini", "--", "toolway"]'


def test_the_default_target_is_the_minimal_one():
    assert list(image.stages())[-1] == "minimal"


def test_the_commands_pass_shellcheck():
    commands = [rest for stage in image.stages().values() for keyword, rest in stage if keyword == "RUN"]
    assert commands
    assert run("shellcheck", "--shell=sh", "-", input=re.sub(r"--mount=\S+", "", "\n".join(commands))) == ""
