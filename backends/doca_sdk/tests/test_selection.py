"""Which backend a machine with the SDK gets, what it may be asked for, and what the commands say of it."""

import contextlib
import io
import json
import os
import runpy
from pathlib import Path

import pytest
from backends.verbs_open.tests import cards
from backends.verbs_open.tests.double import roce

import gpunetio
from gpunetio._config import Settings
from gpunetio.cli._main import main
from gpunetio_doca_sdk import DocaSdk
from gpunetio_doca_sdk.sdk import loader, locate

from .sdk_lab import SdkLab

SCATTER = Path(__file__).parents[3] / "docs/examples/scatter.py"
ON_CPU = {"GPUNETIO_EXECUTOR": "cpu"}
OWN = set(DocaSdk.own_capabilities)
SETTINGS = {"doorbell": "no_record", "ordering": "ooo_rw", "congestion_hint": "01"}


def command(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as output, contextlib.redirect_stderr(io.StringIO()):
        assert main(list(arguments)) == 0
    return output.getvalue()


def chosen(dev):
    return dev.info.backend


def auto(lab, work=chosen, **keywords):
    return lab.call(cards._open, work, {"executor": "cpu", **keywords})


def scatter():
    with contextlib.redirect_stdout(io.StringIO()) as output:
        return runpy.run_path(str(SCATTER))["dev"].info.backend, output.getvalue()


@pytest.fixture(scope="module")
def shared_old_lab(tmp_path_factory):
    setters = ("init_attr_set_ordering_semantic", "init_attr_set_send_dbr_mode", "attr_set_cc_group")
    without = [f"doca_verbs_qp_{name}" for name in setters]
    lab = SdkLab(tmp_path_factory.mktemp("old"), version="3.2.0118", without=without)
    yield lab
    lab.process.kill()


@pytest.fixture
def old_lab(request, needs_double):
    """An SDK that lacks one call of each capability."""
    return request.getfixturevalue("shared_old_lab")


@pytest.fixture
def no_sdk(monkeypatch):
    """For this process, whatever the machine has."""
    monkeypatch.setenv("GPUNETIO_EXECUTOR", "cpu")
    monkeypatch.delenv("DOCA_SDK_LIB_PATH", raising=False)
    monkeypatch.setattr(locate, "USUAL", ())
    monkeypatch.setattr(locate, "_loader_has", lambda name: False)
    monkeypatch.setattr(loader, "_loaded", [])


def test_one_program_runs_with_the_sdk_and_without_it(new_lab):
    lab, said = new_lab(), "4,096 bytes arrived through mlx5, on the cpu executor\n"
    assert lab.call(scatter, DOCA_SDK_LIB_PATH="", **ON_CPU) == ("verbs_open", said)
    assert lab.sdk.log() == []
    assert lab.call(scatter, **ON_CPU) == ("doca_sdk", said)
    assert len([line for line in lab.sdk.log("doca_verbs_qp_modify") if "sq_psn" in line]) == 2
    assert lab.faults() == []


def test_auto_takes_a_usable_sdk_without_a_warning(lab):
    opened = auto(lab)
    assert (opened.result, opened.warnings, opened.reasons["verbs_open/mlx5 on mlx5_0:1"]) == ("doca_sdk", "", "")


@pytest.mark.parametrize(
    "wish",
    [
        {"backend": "verbs_open"},
        *({"backends": {"verbs_open": table}} for table in ({"driver": "proxy"}, {"doorbell": "blueflame"})),
        {"backends": {"verbs_open": {"queues": "verbs"}}},
    ],
)
def test_naming_verbs_open_or_its_driver_passes_over_the_sdk_without_a_warning(lab, wish):
    opened = auto(lab, **wish)
    assert (opened.result, opened.warnings) == ("verbs_open", "")


def test_doing_without_atomics_passes_over_the_sdk_without_opening_it(lab):
    opened = auto(lab, backends={"verbs_open": {"atomics": "never"}})
    assert (opened.driver, "doca_sdk" in opened.warnings, lab.sdk.log()) == ("proxy", False, [])


@pytest.mark.parametrize(
    ("machine", "driver", "words"),
    [
        ({"devices": {}}, "soft", "but Linux shows no ConnectX or BlueField"),
        ({"sdk": {"card_supported": False}}, "mlx5", "context_create failed with DOCA_ERROR_NOT_SUPPORTED: The stand"),
    ],
)
def test_an_sdk_with_no_card_that_it_supports_warns_or_raises(lab, machine, driver, words):
    lab.machine(**machine)
    opened = auto(lab)
    assert (opened.result, opened.driver) == ("verbs_open", driver)
    assert words in opened.warnings
    with pytest.raises(gpunetio.Unavailable, match=words):
        lab.open()


@pytest.mark.parametrize("backend", ["auto", "doca_sdk"])
def test_verbs_open_s_settings_hold_unless_the_sdk_s_table_has_its_own(lab, backend):
    lab.machine({"mlx5_0": [roce("10.0.0.1", "10.0.0.2")]})
    tables = {"verbs_open": {"gid_index": 5, "ack_timeout": 9, "doorbell": "cpu"}, "doca_sdk": {"ack_timeout": 12}}
    opened = auto(lab, cards.transfer, backend=backend, backends=tables)
    assert (opened.result, opened.details["sdk_version"], opened.details["doorbell"]) == (True, "3.3.0109", "cpu")
    assert lab.attributes().items() >= {"gid_index": 5, "timeout": 12}.items()


@pytest.mark.parametrize(("pcie", "relaxed"), [("auto", {False, True}), ("strict", {False})])
def test_the_ordering_on_pcie_and_that_on_the_fabric_are_two_settings(lab, pcie, relaxed):
    tables = {"verbs_open": {"pcie_ordering": pcie}, "doca_sdk": {"ordering": "in_order"}}
    opened = auto(lab, cards.transfer, backends=tables)
    assert (opened.result, opened.details["ordering"]) == (True, "in_order")
    assert {line["relaxed_ordering"] for line in lab.double.log("reg_mr")} == relaxed


def test_optional_calls_become_capabilities_that_can_be_required(lab, old_lab):
    assert auto(lab, require=sorted(OWN)).capabilities >= OWN
    opened = auto(old_lab)
    assert (opened.result, opened.capabilities & OWN) == ("doca_sdk", set())
    for capability in OWN:
        with pytest.raises(
            gpunetio.Unavailable, match=f"doca_sdk/mlx5 on mlx5_0:1: it lacks the required {capability}"
        ):
            auto(old_lab, require=capability)


@pytest.mark.parametrize("key", SETTINGS)
def test_a_setting_that_the_sdk_lacks_is_refused(old_lab, key):
    table = {key: SETTINGS[key]}
    with pytest.raises(gpunetio.Unavailable, match=f"names {key}.*, which SDK 3.2.0118 lacks"):
        old_lab.open(**table)
    opened = auto(old_lab, backends={"doca_sdk": table})
    assert opened.result == "verbs_open"
    assert f"names {key}" in opened.warnings


@pytest.mark.parametrize(
    ("key", "typed", "meant"),
    [
        ("path", " AUTO ", None),
        ("path", "~/doca/lib/", Path.home() / "doca/lib"),
        ("path", " /opt/doca ", Path("/opt/doca")),
        ("ordering", " OOO_RW", "ooo_rw"),
        ("doorbell", "No_Record", "no_record"),
        ("congestion_hint", "0x01FF", b"\x01\xff"),
        ("congestion_hint", "01 ff", b"\x01\xff"),
        ("congestion_hint", "01:ff", b"\x01\xff"),
        ("pkey", "0x8001", 0x8001),
    ],
)
def test_values_are_read_as_people_type_them(key, typed, meant):
    assert getattr(Settings().validate(DocaSdk.config_model, {key: typed}, ()), key) == meant


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ('ordering = "ooo_all"', "a signal could then overtake its data"),
        ('ordering = " OOO_ALL"', "a signal could then overtake its data"),
        ('ordering = "ooo-rw"', "Did you mean 'ooo_rw'"),
        ('doorbell = "blueflame"', "no_record"),
        ('path = ""', "the folder that holds libdoca_common"),
        ("path = 3", "the folder that holds libdoca_common"),
        ("congestion_hint = 0x01ff", "in quotes"),
        ('congestion_hint = "1ff"', "two hexadecimal digits"),
        ('congestion_hint = ""', "1 to 4096 bytes"),
        ('pth = "/opt"', "Did you mean 'path'"),
    ],
)
def test_a_mistake_in_the_table_is_refused_even_with_no_sdk(tmp_path, monkeypatch, line, words):
    (file := tmp_path / "gpunetio.toml").write_text(f"[backends.doca_sdk]\n{line}\n")
    monkeypatch.setenv("GPUNETIO_CONFIG", str(file))
    with pytest.raises(gpunetio.ConfigError, match=f"{file}: 'backends.doca_sdk.{line.split()[0]}' .*{words}"):
        gpunetio.open("rdma", executor="cpu")


def test_info_gives_the_sdk_that_was_chosen(lab):
    info = json.loads(lab.call(command, "info", "--json", **ON_CPU))["rdma"]["chosen"]
    assert (info["backend"], info["details"]["sdk_version"]) == ("doca_sdk", "3.3.0109")
    assert str(lab.sdk.path) in lab.call(command, "info", **ON_CPU)


@pytest.mark.filterwarnings("ignore::gpunetio.FallbackWarning")
@pytest.mark.parametrize(("folder", "words"), [("", "no DOCA SDK was found"), (os.devnull, "cannot be used")])
def test_info_says_why_the_sdk_was_not_chosen(no_sdk, monkeypatch, folder, words):
    monkeypatch.setenv("DOCA_SDK_LIB_PATH", folder)
    info = json.loads(command("info", "--json"))["rdma"]
    (out,) = (one for one in info["candidates"] if one["backend"] == "doca_sdk")
    assert (info["chosen"]["backend"], out["available"]) == ("verbs_open", False)
    assert words in out["reason"]
    assert f"{out['reason']}. {out['remedy']}" in command("info")


def about_the_sdk(doctor):
    status, findings = doctor()
    assert status == 0
    (finding,) = (one for one in findings if one.check.lower().startswith("doca"))
    return finding.level, finding.detail


def test_doctor_gives_the_path_version_and_features(lab, old_lab):
    optional = "congestion_groups, no_record_doorbell, ordering_semantics"
    features = (
        "congestion_groups, cq_record_apart, no_record_doorbell, ordering_semantics, qp_query, read_depth, source_port"
    )
    whole = f"Version 3.3.0109 in {lab.sdk.path}, from DOCA_SDK_LIB_PATH. Optional features: {features}."
    assert about_the_sdk(lab.doctor) == ("ok", whole)
    assert about_the_sdk(old_lab.doctor)[1].endswith(f"read_depth, source_port; not {optional}.")


@pytest.mark.filterwarnings("ignore::gpunetio.FallbackWarning")
def test_doctor_warns_once_of_an_unusable_sdk_and_never_of_an_absent_one(no_sdk, monkeypatch, tmp_path):
    assert about_the_sdk(cards._doctor) == ("ok", "None was found, and verbs_open needs none.")
    monkeypatch.setenv("DOCA_SDK_LIB_PATH", str(tmp_path))
    level, detail = about_the_sdk(cards._doctor)
    assert level == "warning"
    assert f"the DOCA SDK in {tmp_path}, from DOCA_SDK_LIB_PATH, cannot be used" in detail


@pytest.mark.parametrize("backend", ["doca_sdk", "verbs_open"])
def test_the_gid_index_of_bench_holds_for_either_backend(lab, backend):
    lab.machine({"mlx5_0": [roce("10.0.0.1", "10.0.0.2")]})
    arguments = "bench", "write", "-x", "5", "-n", "4", "-s", "64", "--json"
    assert json.loads(lab.call(command, *arguments, GPUNETIO_RDMA__BACKEND=backend, **ON_CPU))["backend"] == backend
    assert lab.attributes()["gid_index"] == 5
