"""The manual's programs run, and what the manual quotes is what runs."""

import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import gpunetio

ROOT = Path(__file__).parents[2]
EXAMPLES = sorted((ROOT / "docs/examples").glob("*.py"))
README, TUTORIAL = ROOT / "README.md", ROOT / "docs/tutorial.md"
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]


def snippets(language, page):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def blocks(language, pages=PAGES):
    return [pytest.param(block, id=page.name) for page in pages for block in snippets(language, page)]


def programs(page):
    """A snippet that starts with an import begins a program, and any other continues the last."""
    found = []
    for snippet in snippets("python", page):
        found.append(snippet if snippet.startswith("import ") else found.pop() + snippet)
    return [pytest.param(program, id=page.name) for program in found]


def run(*arguments, folder):
    result = subprocess.run([sys.executable, *arguments], cwd=folder, capture_output=True, text=True, timeout=200)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.slow
@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.name)
def test_an_example_runs_and_checks_its_own_result(example, tmp_path):
    assert run(example, folder=tmp_path)


@pytest.mark.thorough
@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.name)
def test_the_checker_finds_no_race_in_an_example(example, tmp_path, monkeypatch):
    monkeypatch.setenv("GPUNETIO_CHECK", "1")
    monkeypatch.setenv("GPUNETIO_EXECUTOR", "cpu")
    assert run(example, folder=tmp_path)


@pytest.mark.parametrize("program", programs(README) + programs(TUTORIAL))
def test_the_readme_and_the_tutorial_run_and_check_their_own_results(program, tmp_path):
    assert "assert " in program
    (tmp_path / "program.py").write_text(program)
    run("program.py", folder=tmp_path)


@pytest.mark.parametrize(
    "command",
    sorted(
        {
            line
            for page in (README, TUTORIAL)
            for line in re.findall(r"(?m)^gpunetio [^#\n]*", "".join(snippets("sh", page)))
        }
    ),
)
def test_their_commands_run(command, tmp_path):
    assert run("-m", *command.split(), folder=tmp_path)


@pytest.mark.parametrize("block", blocks("python", [page for page in PAGES if page not in (README, TUTORIAL)]))
def test_python_in_the_manual_is_part_of_an_example(block):
    assert any(block in example.read_text() for example in (ROOT / "docs/examples").rglob("*.py"))


@pytest.mark.parametrize("block", [one for one in blocks("toml") if "[project" not in one.values[0]])
def test_config_in_the_manual_opens(block, tmp_path, monkeypatch):
    (tmp_path / "gpunetio.toml").write_text(block)
    monkeypatch.chdir(tmp_path)
    config = tomllib.loads(block)
    for family in {"rdma"} | {"eth"} & set(config):
        with gpunetio.open(family) as dev:
            assert dev.timeout == config.get("timeout", 30)


@pytest.mark.parametrize(
    "page",
    [*PAGES, *ROOT.glob("backends/*/README.md"), *ROOT.glob("integrations/*/README.md")],
    ids=lambda path: path.name,
)
def test_links_lead_somewhere(page):
    prose = re.sub(r"(?ms)^```.*?^```", "", page.read_text())
    for name, anchor in re.findall(r"\]\((?!http|\.\.\.)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / name if name else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_the_readme_lists_every_page():
    assert [page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name})" not in README.read_text()] == []


def test_pages_that_the_source_names_exist():
    sources = [
        path
        for top in ("*/src", "backends/*/src")
        for path in ROOT.glob(f"{top}/**/*")
        if path.suffix in (".py", ".cuh", ".h")
    ]
    named = {name for path in sources for name in re.findall(r"docs/[\w-]+\.md", path.read_text())}
    assert named
    assert [name for name in named if not (ROOT / name).exists()] == []


def test_the_manual_s_exclusive_posts_arrive():
    (body,) = snippets("cpp", ROOT / "docs/kernels.md")
    kernel = f'extern "C" __global__ void post(rdma::Queue q, rdma::Remote dst, Buffer src) {{\n{body}}}'
    with gpunetio.open("rdma") as dev:
        queue, src, dst = dev.queue(64), dev.alloc(8192, "uint16"), dev.alloc(8192, "uint16")
        queue.connect(queue.address)
        src.write(list(range(8192)))
        module = gpunetio.compile(f"#include <gpunetio/rdma.cuh>\nusing namespace gpunetio;\n{kernel}", dev)
        module.post(1, 1, (queue, dev.attach(dst.descriptor), src)).wait()
        assert dst.read().tolist() == list(range(8192))
