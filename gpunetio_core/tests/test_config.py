"""Where settings come from, and what a mistake in them says."""

import os
from pathlib import Path

import pytest

import gpunetio
from gpunetio._config import Settings
from gpunetio.backend import LoadsCode, Section

pytestmark = pytest.mark.usefixtures("no_config")

FILE = Path("gpunetio.toml")
SAMPLE = """\
# gpunetio.toml. Order: keyword arguments, GPUNETIO_* variables, this file (or the one GPUNETIO_CONFIG names), defaults.
executor = "auto"                      # cuda | cpu
timeout = 30                           # seconds; the default deadline of every wait, host or kernel

[rdma]
backend = "auto"                       # or a list, tried in order; or one name, which never falls back
require = []                           # as a variable: GPUNETIO_RDMA__BACKEND=verbs_open
nic = "auto"                           # the port nearest the GPU; or "mlx5_3:1"

[backends.verbs_open]                  # each backend owns its table's model; an unknown key is an error
driver = "auto"                        # mlx5 | proxy | soft
doorbell = "auto"                      # regular | blueflame | cpu
"""


def complaint(**keywords):
    with pytest.raises(gpunetio.ConfigError) as caught:
        gpunetio.open("rdma", **keywords)
    return str(caught.value)


def test_the_sample_file_loads_and_states_the_defaults():
    defaults = Settings().config
    FILE.write_text(SAMPLE)
    assert Settings().config.model_copy(update={"backends": {}}) == defaults
    with gpunetio.open("rdma") as dev:
        assert dev.timeout == 30


def test_keywords_beat_variables_which_beat_the_file(monkeypatch):
    FILE.write_text("timeout = 1")
    assert Settings().config.timeout == 1
    monkeypatch.setenv("GPUNETIO_TIMEOUT", "2")
    assert Settings({"timeout": None}).config.timeout == 2
    with gpunetio.open("rdma", timeout=3) as dev:
        assert dev.timeout == 3


def test_tables_merge_key_by_key(monkeypatch):
    FILE.write_text('[backends.verbs_open]\ndriver = "mlx5"\ndoorbell = "cpu"\n[rdma]\nrequire = ["get"]\nnic = "a"')
    monkeypatch.setenv("GPUNETIO_RDMA__NIC", "b")
    config = Settings({"backends": {"verbs_open": {"driver": "soft"}}, "rdma": {"require": []}}).config
    assert config.backends == {"verbs_open": {"driver": "soft", "doorbell": "cpu"}}
    assert (config.rdma.nic, config.rdma.require) == (("b",), ())


def test_a_named_file_replaces_the_default_one(monkeypatch, tmp_path):
    FILE.write_text("timeout = 1\nseed = 1")
    Path("other.toml").write_text("timeout = 2")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("GPUNETIO_CONFIG", "~/other.toml")
    assert (Settings().config.timeout, Settings().config.seed) == (2, 0)


@pytest.mark.parametrize("name", ["absent.toml", "~no-such-user/x.toml", "."])
def test_a_named_file_must_be_readable(monkeypatch, name):
    monkeypatch.setenv("GPUNETIO_CONFIG", name)
    assert complaint().startswith(f"{name}: the config file cannot be read")


def test_a_dangling_link_is_not_taken_for_no_file():
    os.symlink("gone.toml", FILE)
    assert "cannot be read" in complaint()


def test_an_empty_variable_is_unset(monkeypatch):
    FILE.write_text("timeout = 4")
    monkeypatch.setenv("GPUNETIO_TIMEOUT", " ")
    monkeypatch.setenv("GPUNETIO_CONFIG", "")
    assert Settings().config.timeout == 4


@pytest.mark.parametrize("text", ["get,send", " get , SEND, ", '["get", "send"]', "['get','send']"])
def test_a_variable_spells_a_list(monkeypatch, text):
    monkeypatch.setenv("GPUNETIO_RDMA__REQUIRE", text)
    assert Settings().config.rdma.require == ("get", "send")


def test_letter_case_a_bom_and_crlf_do_not_matter():
    text = 'Executor = "CPU"\n[RDMA]\nBackend = "Verbs_Open"\n[Backends.VERBS_OPEN]\nDriver = " Soft"\n'
    FILE.write_text(text, encoding="utf-8-sig", newline="\r\n")
    with gpunetio.open("rdma") as dev:
        assert (dev.info.executor, dev.info.backend, dev.info.driver) == ("cpu", "verbs_open", "soft")


MISTAKES = [
    ("timout", "5", "Did you mean 'timeout'?"),
    ("executor", "'gpu'", "Valid: auto, cpu, cuda."),
    ("executor", "'cdua'", "Did you mean 'cuda'?"),
    ("timeout", "'30s'", "number"),
    ("timeout", "0", "greater than 0"),
    ("timeout", "inf", "finite"),
    ("timeout", "1e10", "less than or equal to"),
    ("timeout", "true", "cannot be"),
    ("gpu", "-1", "greater than or equal to 0"),
    ("gpu", "1.5", "integer"),
    ("seed", "18446744073709551616", "less than"),
    ("backend", "'verbs_open'", "Did you mean 'rdma.backend'"),
    ("rdma_backend", "'verbs_open'", "GPUNETIO_RDMA__BACKEND"),
    ("rdma", "'verbs_open'", "table"),
    ("rdma.timeout", "5", "above the first [table]"),
    ("rdma.bakend", "'auto'", "Did you mean 'backend'?"),
    ("rdma.backend", "'verbs-open'", "Did you mean 'verbs_open'?"),
    ("rdma.backend", "'atuo'", "Did you mean 'auto'?"),
    ("rdma.backend", "['auto', 'verbs_open']", "'auto', which is no installed backend"),
    ("rdma.backend", "[]", "cannot be empty"),
    ("rdma.also", "['verbs']", "Did you mean 'verbs_open'?"),
    ("rdma.require", "['atomic']", "Did you mean 'atomics'?"),
    ("backends.verbs_open_driver", "'soft'", "two underscores"),
    ("backends.verbs_open.drivr", "'soft'", "Did you mean 'driver'?"),
    ("backends.verbs_open.driver", "'mlx'", "Did you mean 'mlx5'?"),
    ("backends.verbs_open.driver", "5", "Valid: auto, mlx5, proxy, soft."),
]


@pytest.mark.parametrize(("key", "value", "advice"), MISTAKES)
def test_a_mistake_in_the_file_names_the_file_the_key_and_the_remedy(key, value, advice):
    FILE.write_text(f"{key} = {value}")
    assert complaint().startswith(f"gpunetio.toml: '{key}' ")
    assert advice in complaint()


@pytest.mark.parametrize(("key", "value", "advice"), MISTAKES)
def test_a_mistake_in_a_variable_names_the_variable(monkeypatch, key, value, advice):
    FILE.write_text(SAMPLE)
    variable = f"GPUNETIO_{key.upper().replace('.', '__')}"
    monkeypatch.setenv(variable, value.strip("'"))
    assert complaint().startswith(f"Variable {variable}: '{key}' ")
    assert advice in complaint()


@pytest.mark.parametrize(
    ("keywords", "key"),
    [
        ({"backend": 5}, "rdma.backend"),
        ({"require": [None]}, "rdma.require"),
        ({"nic": ""}, "rdma.nic"),
        ({"timeout": float("nan")}, "timeout"),
        ({"timeout": {"seconds": 3}}, "timeout"),
        ({"backends": ["verbs_open"]}, "backends"),
        ({"backends": {"verbs": {}}}, "backends.verbs"),
        ({"executor": "cpu", "gpu": 0}, "gpu"),
    ],
)
def test_a_mistake_in_a_keyword_is_not_blamed_on_the_file(keywords, key):
    FILE.write_text(SAMPLE)
    assert complaint(**keywords).startswith(f"Argument: '{key}' ")


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        pytest.param(b"timeout = 1\nexecutor = cpu", "line 2", id="unquoted"),
        pytest.param(b"[rdma\n", "line 1", id="open-table"),
        pytest.param(b"timeout = 1\ntimeout = 2\n", "line 2", id="repeated"),
        pytest.param(b"timeout = 1\nTimeout = 2", "given twice", id="repeated-in-other-case"),
        pytest.param(b"cache_dir = ''", "path of a folder", id="empty-folder"),
        pytest.param(b"cache_dir = 5", "path of a folder", id="numeric-folder"),
        pytest.param(b'cache_dir = "a\\u0000"', "path of a folder", id="nul-in-folder"),
        pytest.param(b"[backends.verbsopen]", "Did you mean 'verbs_open'?", id="empty-misspelt-table"),
        pytest.param("timeout = 1".encode("utf-16"), "Save the file as UTF-8", id="utf-16"),
        pytest.param(b"#" * (2**20 + 1), "at most 1048576 bytes", id="huge"),
        pytest.param(b"seed = " + b"9" * 5000, "not valid TOML", id="long-number"),
        pytest.param(b"a = " + b"[" * 5000 + b"]" * 5000, "nested", id="deep-list"),
        pytest.param(b"a" + b".a" * 20 + b" = 1", "nested", id="deep-table"),
    ],
)
def test_a_broken_file_is_named_with_the_cause(data, cause):
    FILE.write_bytes(data)
    assert complaint().startswith("gpunetio.toml: ")
    assert cause in complaint()


def test_a_misspelt_family_gets_the_nearest():
    with pytest.raises(gpunetio.ConfigError, match="Did you mean 'rdma'"):
        gpunetio.open("rmda")


@pytest.mark.parametrize(("standing", "given"), [("source", "sink"), ("sink", "source")])
def test_a_keyword_for_a_source_or_sink_replaces_both_settings(standing, given):
    FILE.write_text(f'[eth]\n{standing} = "standing.pcap"\nrequire = ["timed_send"]\n')
    eth = Settings({"eth": {given: "given.pcap", standing: None}}).config.eth
    assert (getattr(eth, given), getattr(eth, standing), eth.require) == ("given.pcap", None, ("timed_send",))


@pytest.mark.parametrize(
    ("text", "key"),
    [
        ('cache_dir = "auto"', "cache_dir"),
        ('[backends.doca_sdk]\npath = "."', "backends.doca_sdk.path"),
        ('[Backends.DOCA_SDK]\nPATH = "."', "backends.doca_sdk.path"),
    ],
)
def test_a_file_that_is_only_found_cannot_choose_code_until_it_is_named(monkeypatch, text, key):
    monkeypatch.delenv("GPUNETIO_CACHE_DIR", raising=False)
    FILE.write_text(text)
    assert complaint().startswith(f"gpunetio.toml: '{key}' decides which code is loaded")
    assert f"GPUNETIO_CONFIG={FILE.absolute()}" in complaint()
    monkeypatch.setenv("GPUNETIO_CONFIG", str(FILE))
    gpunetio.open("rdma", backend="dma").close()


def test_a_found_file_may_state_the_default_or_be_overridden(monkeypatch, tmp_path):
    FILE.write_text('cache_dir = "."\n[backends.doca_sdk]\npath = "auto"')
    monkeypatch.setenv("GPUNETIO_CACHE_DIR", str(tmp_path / "mine"))
    gpunetio.open("rdma", backend="dma").close()
    assert Settings().config.cache_dir == tmp_path / "mine"


@pytest.mark.parametrize("line", ['plugins = ["a.so"]', 'inner.helper = "a"', 'several = [{helper = "a"}]'])
def test_a_backend_marks_its_own_settings_that_load_code(stub, line):
    class Inner(Section):
        helper: LoadsCode[str] | None = None

    class Config(Section):
        plugins: tuple[LoadsCode[str], ...] = ()
        inner: Inner = Inner()
        several: tuple[Inner, ...] = ()

    stub("marked", config_model=Config)
    FILE.write_text(f"[backends.marked]\n{line}")
    assert f"'backends.marked.{line.split()[0]}' decides which code" in complaint()


@pytest.mark.parametrize("service", ["GPUNETIO", "GPUNETIO_RANK_0", "GPUNETIO_RDMA"])
def test_the_variables_of_a_kubernetes_service_are_no_settings(monkeypatch, service):
    defaults = Settings().config
    variables = {"SERVICE_HOST": "::1", "SERVICE_PORT": "80", "SERVICE_PORT_MY_STORE": "80", "PORT": "udp://[::1]:80"}
    variables |= {"PORT_80_UDP": "udp://[::1]:80", "PORT_80_UDP_PROTO": "udp", "PORT_80_UDP_PORT": "80"}
    for name, value in (variables | {"PORT_80_UDP_ADDR": "::1"}).items():
        monkeypatch.setenv(f"{service}_{name}", value)
    assert Settings().config == defaults


@pytest.mark.parametrize("name", ["GPUNETIO_PORT", "GPUNETIO_TIMOUT", "GPUNETIO_BACKENDS__DMA__MY_SERVICE_PORT"])
def test_a_mistaken_variable_is_not_taken_for_a_service(monkeypatch, name):
    monkeypatch.setenv(name, "80")
    assert complaint().startswith(f"Variable {name}: ")
