"""Backends and add-ons load by entry point, and a broken one stops no other."""

import argparse
import re
import sys
from pathlib import Path

import pytest

import gpunetio
from gpunetio import hooks
from gpunetio.backend import CONTRACT, Candidate, DeviceCode, Finding, Section, Tier

pytestmark = pytest.mark.usefixtures("no_config")


def info(**keywords):
    with gpunetio.open("rdma", executor="cpu", **keywords) as dev:
        return dev.info


def why_out(name):
    """Also checks that another backend opens instead, and that naming this one raises."""
    chosen = info()
    assert chosen.backend != name
    (reason,) = (one.reason for one in chosen.candidates if one.backend == name)
    with pytest.raises(gpunetio.Unavailable, match=re.escape(reason.rstrip("."))):
        info(backend=name)
    return reason


def fail(*_):
    raise OSError("the bus is on fire")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("import absent_module", "ModuleNotFoundError: No module named 'absent_module'"),
        ("def (", "SyntaxError"),
        ("assert False, 'needs a card'", "AssertionError: needs a card"),
        ("raise SystemExit('no licence')", "SystemExit: no licence"),
        ("", "has no attribute 'Broken'"),
        ("Broken = 5", "no subclass of gpunetio.backend.Backend"),
        ("from gpunetio.backend import Backend as Broken", "has no attribute 'name'"),
    ],
)
def test_a_backend_that_does_not_import_is_listed_with_the_message(install, source, message):
    install(backends={"broken": "broken_backend:Broken"}, files={"broken_backend.py": source})
    assert message in why_out("broken")


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"contract": CONTRACT + 1}, f"version {CONTRACT + 1}, and this gpunetio has version {CONTRACT}"),
        ({"contract": 0}, "contract version 0"),
        ({"name": "other"}, "calls itself 'other'"),
        ({"priority": "high"}, "priority is 'high'"),
        ({"config_model": dict}, "config_model"),
        ({"families": {"rdma": DeviceCode("absent.cuh", "Queue", (Path(__file__).parent,))}}, "absent.cuh is in none"),
        ({"families": {"rdma": DeviceCode("a.cuh", "Queue>; int x", ())}}, "not a plain name"),
        ({"__init__": fail}, "OSError: the bus is on fire"),
        ({"probe": fail}, "its probe raised OSError: the bus is on fire"),
        ({"named_driver": fail}, "OSError: the bus is on fire"),
        ({"probe": lambda *_: []}, "its probe found nothing"),
        ({"probe": lambda *_: ["card"]}, "its probe raised"),
        ({"probe": lambda *_: [Candidate("card", "fastest")]}, "'fastest' is not a valid Tier"),
        ({"probe": lambda *_: [Candidate("card", Tier.DIRECT, distance=None)]}, "its probe raised TypeError"),
        ({"open": fail, "priority": 99}, "it did not open: OSError: the bus is on fire"),
        ({"open": lambda *_: None, "priority": 99}, "returned None"),
    ],
)
def test_a_malformed_backend_is_listed_with_what_is_wrong(stub, attributes, message):
    stub("broken", **attributes)
    assert message in why_out("broken")


def test_a_missing_method_is_named(install):
    source = """
        from gpunetio.backend import Backend
        class Half(Backend):
            name, contract, families = "half", 1, {}
            def open(self, candidate, request): ...
    """
    install(backends={"half": "half_backend:Half"}, files={"half_backend.py": source})
    assert "probe" in why_out("half")


def test_a_device_with_no_depth_limit_is_refused(stub):
    import lax_backend

    stub("broken", open=lambda *_: type("Deep", (lax_backend.Device,), {"limits": {}})(), priority=99)
    assert "Deep has no limits['max_depth']" in why_out("broken")


def test_two_packages_that_claim_a_name_are_both_named(install):
    first, second = install(backends={"lax": "lax_backend:Lax"}), install(backends={"lax": "rival:Lax"})
    reason = why_out("lax")
    assert f"{first.name} 1.0 (lax_backend:Lax)" in reason
    assert f"{second.name} 1.0 (rival:Lax)" in reason


def test_one_package_seen_twice_is_no_clash(install):
    install(backends={"lax": "lax_backend:Lax"})
    install(backends={"lax": "lax_backend:Lax"})
    assert info(backend="lax").backend == "lax"


def test_a_backend_that_needs_a_setting_stops_no_other(stub):
    class Config(Section):
        server: str

    stub("needy", config_model=Config, priority=99)
    assert any("'backends.needy.server' is not set" in one.reason for one in info().candidates)
    with pytest.raises(gpunetio.ConfigError, match=r"'backends\.needy\.server' is not set"):
        info(backend="needy")
    assert info(backends={"needy": {"server": "here"}}).backend == "needy"


def test_only_the_backends_needed_are_imported(install):
    install(backends={"lazy": "lazy_backend:Lazy"}, files={"lazy_backend.py": "Lazy = None"})
    info(backend="verbs_open")
    with pytest.raises(gpunetio.ConfigError, match="Did you mean 'lazy'"):
        info(backend="lasy")
    assert "lazy_backend" not in sys.modules
    info()
    assert "lazy_backend" in sys.modules


def test_importing_the_core_imports_no_backend_and_no_cuda(run_python):
    result = run_python("import sys, gpunetio; print(*{name.partition('.')[0] for name in sys.modules})")
    assert [name for name in result.stdout.split() if re.match("gpunetio|cuda$|cupy|torch", name)] == ["gpunetio"]


def test_opening_the_soft_driver_only_probes_the_dma_backend(run_python, no_config):
    result = run_python(
        """
        import sys, gpunetio
        with gpunetio.open("rdma", executor="cpu") as dev:
            print(*(one.driver for one in dev.info.candidates if one.available))
            print(*sys.modules)
        """
    )
    drivers, modules = map(str.split, result.stdout.splitlines())
    assert drivers == ["soft", "p2p"]
    assert [name for name in modules if re.match(r"gpunetio_dma\.(_native|p2p|local|gpus)|cuda$|cupy", name)] == []


def test_the_cores_source_names_no_backend():
    roots = (Path(gpunetio.__file__).parent, Path(__file__).parents[1] / "csrc")
    files = [path for root in roots for path in root.rglob("*") if path.suffix in (".py", ".h", ".cuh", ".cpp", ".hpp")]
    assert files
    assert [path for path in files if re.search("verbs_open|doca_sdk|gpunetio_(eth|dma)\\b", path.read_text())] == []


def add_on(install, signature, body, name="addon"):
    source = f"from gpunetio.backend import *\nfrom gpunetio.hooks import hookimpl\n@hookimpl\ndef {signature}: {body}"
    install(add_ons={name: name}, files={f"{name}.py": source})


@pytest.mark.parametrize(
    ("body", "chosen", "reason"),
    [
        ("assert family == 'rdma'", "best", ""),
        ("candidates.sort(key=lambda one: one.backend == 'best')", "verbs_open", ""),
        ("del candidates[0]", "verbs_open", "an add-on vetoed it"),
        ("candidates[0] = None", "verbs_open", "an add-on vetoed it"),
        ("candidates[0] = candidates[0].unavailable('it is reserved')", "verbs_open", "it is reserved"),
        ("candidates.insert(0, Candidate('new', Tier.DIRECT, backend='invented'))", "best", ""),
        ("candidates[:] = [one.unavailable('') for one in candidates[1:]]", "verbs_open", "an add-on vetoed it"),
    ],
)
def test_an_add_on_reorders_and_vetoes_but_neither_invents_nor_revives(install, stub, body, chosen, reason):
    stub("best", Candidate("card", Tier.DIRECT), priority=99)
    add_on(install, "gpunetio_rank_candidates(family, candidates)", body)
    result = info()
    assert (result.backend, result.driver) == (chosen, "card" if chosen == "best" else "soft")
    assert [one.reason for one in result.candidates if one.backend == "best"] == [reason]


def test_an_add_on_that_raises_while_ranking_stops_the_choice(install):
    add_on(install, "gpunetio_rank_candidates()", "1 / 0")
    with pytest.raises(gpunetio.Error, match="An add-on raised ZeroDivisionError"):
        info()


def test_add_ons_give_findings_and_commands(install):
    add_on(install, "gpunetio_doctor_checks()", "return [Finding('fan', 'ok', 'it spins')]", "checker")
    add_on(install, "gpunetio_add_commands(commands)", "commands.add_parser('hello').set_defaults(run=lambda _: 7)")
    assert [Finding("fan", "ok", "it spins")] in hooks.manager().hook.gpunetio_doctor_checks()
    parser = argparse.ArgumentParser()
    hooks.manager().hook.gpunetio_add_commands(commands=parser.add_subparsers())
    assert parser.parse_args(["hello"]).run(None) == 7


@pytest.mark.parametrize(
    ("signature", "message"),
    [("gpunetio_rank(candidates)", "gpunetio_rank"), ("gpunetio_rank_candidates(colour)", "colour"), ("(", "Syntax")],
)
def test_a_broken_add_on_is_left_out_with_a_warning(install, signature, message):
    add_on(install, signature, "candidates.clear()", "a_broken")
    add_on(install, "gpunetio_doctor_checks()", "return []", "sound")
    with pytest.warns(gpunetio.FallbackWarning, match=f"(?s)'a_broken' was left out.*{message}"):
        assert info().driver == "soft"
    assert (hooks.manager().has_plugin("a_broken"), hooks.manager().has_plugin("sound")) == (False, True)
