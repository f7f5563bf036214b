"""The manual's packages: installed by pip, and used as their pages say."""

import json
import os
import re
import site
import subprocess
import sysconfig
import venv
from pathlib import Path

import pytest

from gpunetio import backend

DOCS = Path(__file__).parents[2] / "docs"
TINY, RELAY = DOCS / "examples/tiny_backend", DOCS / "examples/proxy_backend"
RELAY_TESTS = (
    "make_different_calls or overtake_a_long_put or keep_a_ring_full or closed_buffer_s_descriptor or "
    "same_handles_connect or a_reset_dropped or held_back_is_not or named_nic"
)


def files_in(folder):
    paths = [path for path in folder.rglob("*") if path.suffix in (".toml", ".py", ".cuh", ".c", ".h")]
    return {str(path.relative_to(folder)): path.read_text() for path in paths}


def test_the_tiny_backend_is_tiny_and_imports_only_the_contract():
    files = files_in(TINY)
    assert sum(text.count("\n") for text in files.values()) < 150
    assert re.findall(r"^(?:from|import) gpunetio.*", "".join(files.values()), re.MULTILINE) == [
        "from gpunetio import backend"
    ]


def test_the_page_names_all_of_the_contract_that_the_relay_backend_uses():
    files, page = files_in(RELAY / "gpunetio_relay"), (DOCS / "backends.md").read_text()
    python, native = files.pop("__init__.py"), re.sub(r"(?s)/\*.*?\*/|//[^\n]*", "", "".join(files.values()))
    used = {
        *re.findall(r"\b(?:backend(?:\.Tier)?|request|memory|ring|doorbell|thread|drain|library)\.(\w+)", python),
        *re.findall(r"<(gpunetio/[\w/.]+)>", native),
        *re.findall(r"\b(?:slots|claim|dst|src|word)\.(\w+)", native),
        *re.findall(r"\b(?:gpunetio_|GPUNETIO_)\w+|\b\w+::\w+|\b[A-Z][a-z]\w+", native),
    }
    for name in "Backend", "Device", "Queue", "Buffer":
        used |= getattr(backend, name).__abstractmethods__
    assert {"HostDoorbell", "reap", "first_index", "gpunetio_report_failure", "attach"} <= used
    code = " ".join(re.findall(r"`([^`]+)`", page.replace("```", "`")))
    assert sorted(name for name in used if not re.search(rf"\b{name}\b", code)) == []


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    """Runs a module in a throwaway environment, which sees this one's packages and has the manual's as well."""
    folder = tmp_path_factory.mktemp("packages")
    venv.create(folder / "venv", symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": folder / "venv"}))
    (packages / "outer.pth").write_text(
        "".join(f"import site; site.addsitedir({one!r})\n" for one in site.getsitepackages())
    )

    def run(*arguments, **variables):
        ours = ("GPUNETIO_", "PYTEST_", "SITE_")
        kept = {key: value for key, value in os.environ.items() if not key.startswith(ours) or "CACHE_DIR" in key}
        command = [folder / "venv/bin/python", "-m", *arguments]
        result = subprocess.run(command, cwd=folder, env=kept | variables, capture_output=True, text=True, check=False)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    for package, source in ("tiny", TINY), ("relay", RELAY), ("add_ons", DOCS / "examples/add_ons"):
        for name, text in files_in(source).items():
            (path := folder / package / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
    run("pip", "install", "--quiet", "--no-deps", "--no-build-isolation", "./tiny", "./relay", "./add_ons")
    return run


@pytest.mark.thorough
def test_the_tiny_backend_passes_the_suite(python):
    out = python("gpunetio", "conformance", "--backend", "tiny")
    assert "backend tiny, driver copy" in out
    assert re.search("^PASS", out, re.MULTILINE)
    counts = re.findall(r"^guarantee \d: .*? +(\d+) +(\d+) +\d+$", out, re.MULTILINE)
    assert [(int(passed) > 10, failed) for passed, failed in counts] == [(True, "0")] * 8


@pytest.mark.parametrize(
    "tests",
    [
        pytest.param(RELAY_TESTS, id="part", marks=pytest.mark.slow),
        pytest.param("", id="whole", marks=pytest.mark.thorough),
    ],
)
def test_the_relay_backend_passes_the_suite(python, tests):
    out = python("gpunetio", "conformance", "--backend", "relay", "-m", "not gpu", "-k", tests)
    assert "backend relay, driver thread" in out
    counts = re.findall(r"^guarantee \d: .*? +(\d+) +(\d+) +\d+$", out, re.MULTILINE)
    assert [(int(passed) > 0, failed) for passed, failed in counts] == [(True, "0")] * 8


@pytest.mark.slow
def test_the_ranking_add_on_vetoes_what_is_reserved(python):
    rdma = json.loads(python("gpunetio", "info", "--json", SITE_RESERVED="mlx5,proxy,soft,p2p,tcp,thread"))["rdma"]
    assert rdma["chosen"]["backend"] == "tiny"
    assert [one["reason"] for one in rdma["candidates"] if one["driver"] == "soft"] == ["this site has reserved it"]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "level"), [("", "ok"), ("absent", "warning")])
def test_the_doctor_add_on_checks_its_folder(python, tmp_path, name, level):
    findings = json.loads(python("gpunetio", "doctor", "--json", SITE_SCRATCH=str(tmp_path / name)))["findings"]
    assert [one["level"] for one in findings if one["check"] == "scratch"] == [level]


@pytest.mark.slow
def test_the_command_add_on_runs(python):
    assert json.loads(python("gpunetio", "limits", "--backend", "tiny")) == {"max_depth": 4096, "max_processes": 1}
