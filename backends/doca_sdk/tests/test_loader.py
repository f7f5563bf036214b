"""Finding and loading the SDK. Only a load that succeeds marks a process, so the failures share one."""

import ctypes
import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
from backends.verbs_open.tests import cards

import gpunetio
from gpunetio_doca_sdk.sdk import locate

from .stand_in import LIBRARIES

VARIABLE = "DOCA_SDK_LIB_PATH"
LOAD = """
import ctypes, os, sys
from pathlib import Path
from gpunetio_doca_sdk.sdk import loader, locate
locate.USUAL = ()
if sys.argv[1:]:
    other = ctypes.CDLL(sys.argv[1], os.RTLD_GLOBAL)
place = locate.locate(None)
sdk = loader.load(place)
print(place.origin, sdk.file, sdk.version, sep="\\n")
"""


def python(code, *arguments, **variables):
    command = [sys.executable, "-c", code, *map(str, arguments)]
    environment = os.environ | {VARIABLE: ""} | {name: str(value) for name, value in variables.items()}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr
    return result.stdout.splitlines()


def mapped():
    return {
        line.split(maxsplit=5)[-1] for line in Path("/proc/self/maps").read_text().splitlines() if "libdoca" in line
    }


def nowhere_usual():
    return mock.patch.object(locate, "USUAL", (Path("/nonexistent/doca/lib"),))


def both_ways(path):
    """What `auto` opens, why the backend by name does not, and what that leaves loaded."""
    keywords = {"executor": "cpu", "backends": {"doca_sdk": {"path": path}}}
    opened = cards._open(lambda dev: (dev.info.backend, dev.info.candidates), keywords)
    with pytest.raises(gpunetio.Unavailable) as refusal:
        gpunetio.open("rdma", backend="doca_sdk", **keywords)
    return opened, pickle.loads(pickle.dumps(refusal.value)), mapped()


@pytest.fixture(scope="module")
def shared_bare_lab(tmp_path_factory):
    lab = cards.Lab(tmp_path_factory.mktemp("bare"), {VARIABLE: ""})
    yield lab
    lab.process.kill()


@pytest.fixture
def bare_lab(request, needs_double):
    """A process on the double that has loaded no SDK."""
    lab = request.getfixturevalue("shared_bare_lab")
    lab.machine(having=[nowhere_usual])
    return lab


def test_the_config_comes_before_the_variable_and_that_before_the_usual_folders(tmp_path, monkeypatch):
    configured, named, empty, usual = (tmp_path / name for name in ("configured", "named", "empty", "usual"))
    usual.mkdir()
    (usual / "libdoca_common.so").touch()
    monkeypatch.setattr(locate, "USUAL", (empty, usual))
    monkeypatch.setattr(locate, "_loader_has", lambda name: True)
    monkeypatch.setenv(VARIABLE, f" {named} ")
    assert locate.locate(configured).folder == configured
    assert locate.locate(None).folder == named
    monkeypatch.setenv(VARIABLE, "")
    assert locate.locate(None).folder == usual
    shutil.rmtree(usual)
    assert locate.locate(None).folder is None


def test_the_versioned_name_comes_first(tmp_path):
    place = locate.locate(tmp_path)
    for name in ("libdoca_verbs.so", "libdoca_verbs.so.2"):
        (tmp_path / name).touch()
        assert place.file("libdoca_verbs") == str(tmp_path / name)


@pytest.mark.parametrize("suffix", [".so.2", ".so"])
def test_the_loader_s_path_comes_last(stand_in, suffix):
    sdk = stand_in(suffix=suffix, version="3.10.0001")
    found = python(LOAD, LD_LIBRARY_PATH=sdk.path)
    assert found == ["the loader's path", f"{sdk.path}/libdoca_common{suffix}", "3.10.0001"]


def test_a_named_folder_supplies_every_library_whatever_the_loader_s_path_holds(stand_in):
    named, other = stand_in(version="3.1.0105"), stand_in()
    code = f"{LOAD}\nprint(open('/proc/self/maps').read())"
    origin, _, version, *maps = python(code, DOCA_SDK_LIB_PATH=named.path, LD_LIBRARY_PATH=other.path)
    assert (origin, version) == (VARIABLE, "3.1.0105")
    assert {line.split()[-1] for line in maps if "libdoca" in line} == {f"{named.path}/{one}.so.2" for one in LIBRARIES}


def test_importing_the_package_loads_none_of_the_sdk(stand_in):
    sdk = stand_in()
    code = """
import importlib, pkgutil, gpunetio_doca_sdk as package
for module in pkgutil.walk_packages(package.__path__, "gpunetio_doca_sdk."):
    print(importlib.import_module(module.name).__name__)
print("libdoca" in open("/proc/self/maps").read())
"""
    *modules, loaded = python(code, DOCA_SDK_LIB_PATH=sdk.path, LD_LIBRARY_PATH=sdk.path)
    assert "gpunetio_doca_sdk.sdk.loader" in modules
    assert loaded == "False"


def test_another_library_s_symbol_of_the_same_name_is_not_taken(stand_in, tmp_path):
    source = (
        'extern "C" const char* doca_version_runtime() { return "9.9"; } extern "C" void doca_verbs_qp_get_qpn() {}'
    )
    command = ["g++", "-shared", "-fPIC", "-x", "c++", "-", "-o", tmp_path / "open.so"]
    subprocess.run(command, input=source, text=True, check=True)
    code = f"""{LOAD}
everywhere = ctypes.cast(ctypes.CDLL(None).doca_verbs_qp_get_qpn, ctypes.c_void_p).value
print(everywhere == ctypes.cast(other.doca_verbs_qp_get_qpn, ctypes.c_void_p).value)
print(loader._file_of(sdk.functions["doca_verbs_qp_get_qpn"]).name)
"""
    found = python(code, tmp_path / "open.so", DOCA_SDK_LIB_PATH=stand_in().path)
    assert found[2:] == ["3.3.0109", "True", "libdoca_verbs.so.2"]


def test_with_no_sdk_the_reason_lists_where_it_looked_and_nothing_warns(bare_lab):
    opened, refusal, loaded = bare_lab.call(both_ways, "auto")
    assert (opened.result[0], opened.driver, opened.warnings, loaded) == ("verbs_open", "mlx5", "", set())
    for place in ("the config's path", VARIABLE, "/nonexistent/doca/lib", "the loader's path"):
        assert place in opened.reasons["doca_sdk/mlx5"]
    assert opened.reasons["doca_sdk/mlx5"] in str(refusal)


def assert_refused(lab, path, words):
    opened, refusal, loaded = lab.call(both_ways, path)
    (candidate,) = (one for one in opened.result[1] if one.backend == "doca_sdk")
    assert (opened.result[0], opened.driver, loaded) == ("verbs_open", "mlx5", set())
    assert candidate.reason == f"the DOCA SDK in {path}, from the config's path, cannot be used: {words}"
    assert candidate.remedy.startswith("Name the library folder of DOCA 3.1")
    assert f"{candidate.reason}. {candidate.remedy}" in opened.warnings
    assert f"{candidate.reason}. {candidate.remedy}" in str(refusal)


def loader_s_message(file):
    with pytest.raises(OSError, match="libdoca") as failure:
        ctypes.CDLL(file)
    return str(failure.value)


@pytest.mark.parametrize("fault", ["absent", "empty", "a file", "no library", "empty library", "broken link"])
def test_a_wrong_folder_is_refused_in_the_loader_s_words(bare_lab, tmp_path, fault):
    path = tmp_path / "Dr. Who's': DOCA"  # what a careless split would cut at
    library = path / "libdoca_common.so.2"
    if fault != "absent":
        path.touch() if fault == "a file" else path.mkdir()
    if fault == "broken link":
        library.symlink_to("libdoca_common.so.3.3.0109")
    elif "library" in fault:
        library.write_text("<html>Not found</html>" * 10 * (fault == "no library"))
    assert_refused(bare_lab, path, loader_s_message(library))


NO_FILE = "cannot open shared object file: No such file or directory"
SHAPES = [
    *(({"without_library": name}, f"{{}}/{name}.so.2: {NO_FILE}") for name in LIBRARIES),
    *(({"missing_dependency": name}, f"libabsent.so.2: {NO_FILE}") for name in LIBRARIES),
    *(
        ({"without": [symbol]}, f"{{}}/libdoca_{library}.so.2: undefined symbol: {symbol}")
        for library, symbol in [
            ("common", "doca_version_runtime"),
            ("common", "doca_uar_create"),
            ("verbs", "doca_verbs_qp_get_wq"),
            ("gpunetio", "doca_gpu_dmabuf_fd"),
        ]
    ),
    ({"version": "3.0.0058", "without_library": "libdoca_verbs"}, "its version, 3.0.0058, is too old"),
    ({"version": "2.10.0087"}, "its version, 2.10.0087, is too old"),
    ({"version": "Ver. three"}, "it gives its version as 'Ver. three'"),
    ({"version": ""}, "it gives its version as ''"),
]


@pytest.mark.parametrize(("shape", "words"), SHAPES, ids=[repr(shape) for shape, _ in SHAPES])
def test_an_sdk_that_is_incomplete_or_old_is_refused_and_unloaded(bare_lab, stand_in, shape, words):
    path = stand_in(**shape).path
    assert_refused(bare_lab, path, words.format(path))


def test_a_broken_sdk_on_the_loader_s_path_is_not_mistaken_for_none(stand_in):
    code = f"""
try:
    exec({LOAD!r})
except Exception as error:
    print(error)
"""
    (message,) = python(code, LD_LIBRARY_PATH=stand_in(missing_dependency="libdoca_common").path)
    assert message.startswith(f"the DOCA SDK on the loader's path cannot be used: libabsent.so.2: {NO_FILE}. Install")


def test_a_process_keeps_its_first_sdk_and_says_so(lab, stand_in, tmp_path):
    lab.open()
    second = stand_in()
    with pytest.raises(gpunetio.Unavailable, match=f"already loaded the one in {lab.sdk.path}. Name that one"):
        lab.open(path=second.path)
    assert {Path(file).parent for file in lab.call(mapped)} == {lab.sdk.path}
    (tmp_path / "link").symlink_to(lab.sdk.path)
    assert lab.open(path=tmp_path / "link").details["sdk_path"] == str(lab.sdk.path)
