"""Sources, as people type them."""

import socket

import pytest

import gpunetio
from gpunetio_eth.sources import Files, Interface, Url, parse


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setattr(socket, "if_nameindex", lambda: [(1, "lo"), (2, "ens1f0"), (3, "ens1f0.100"), (4, "br.lan")])


@pytest.mark.parametrize(
    ("text", "host", "port"),
    [
        ("udp://239.1.2.3:4991", "239.1.2.3", 4991),
        (" UDP://239.1.2.3:4991/\n", "239.1.2.3", 4991),
        ("udp://@239.1.2.3:4991", "239.1.2.3", 4991),
        ("udp://:4991", "", 4991),
        ("udp://@:4991", "", 4991),
        ("udp://localhost", "localhost", None),
        ("udp://[::1]:65535", "::1", 65535),
        ("udp://[ff02::1%enP1s0]:1", "ff02::1%enP1s0", 1),
        ("udp://[ff02::1%25ens1f0]:1", "ff02::1%ens1f0", 1),
        ("udp://[ff02::1%25]:1", "ff02::1%25", 1),
    ],
)
def test_urls(text, host, port):
    assert parse(text, None) == Url(host, port) == parse(str(Url(host, port)), None)


@pytest.mark.parametrize(
    "text",
    [
        "udp://",
        "udp:4991",
        "udp:/239.1.2.3:4991",
        "udp//239.1.2.3:4991",
        "udp://host:0",
        "udp://host:65536",
        "udp://host:port",
        "udp://::1:4991",
        "udp://ff02::1",
        "udp://[::1:4991",
        "udp://[::1]4991",
        "udp://host:1/stream",
        "udp://host:1?ttl=2",
        "udp://10.0.0.1@232.1.1.1:1",
        "udp://4991",
        "tcp://host:1",
        "rtp://239.1.2.3:5004",
        "239.1.2.3:4991",
        "239.1.2.3",
        "my.host:4991",
        "[::1]:4991",
        ":4991",
    ],
)
def test_a_near_miss_of_a_url_is_shown_the_form(text):
    with pytest.raises(gpunetio.ConfigError, match=r"Write (it as )?udp://"):
        parse(text, None)


@pytest.mark.parametrize("name", ["lo", "ens1f0.100", "br.lan", " ens1f0\n"])
def test_interfaces(name):
    found = parse(name, None)
    assert isinstance(found, Interface)
    assert (found.index, found.name) in socket.if_nameindex()
    assert found.name == name.strip()


@pytest.mark.parametrize("name", ["sky.pcap", "SKY.PCAPNG", "./sky", "a b/c", "at 12:30.cap", "sky.pcap.1", "./lo"])
def test_a_name_that_looks_like_a_file_is_one_before_it_exists(tmp_path, name):
    assert parse(name, None) == Files(tmp_path / name, None)


@pytest.mark.parametrize("name", ["dump", "12:30", "10.0.0.1"])
def test_any_other_name_is_a_file_if_there_is_one(tmp_path, name):
    (tmp_path / name).touch()
    assert parse(name, "~/out") == Files(tmp_path / name, tmp_path / "home/out")


@pytest.mark.parametrize(("name", "nearest"), [("ens1f1", "ens1f0"), ("ens1f0.101", "ens1f0.100"), ("LO", "lo")])
def test_an_unknown_name_gets_the_nearest_interface(name, nearest):
    with pytest.raises(gpunetio.Unavailable, match=f"no interface or file named '{name}'. Did you mean '{nearest}'"):
        parse(name, None)


def test_a_name_that_is_both_is_not_guessed_at(tmp_path):
    (tmp_path / "lo").touch()
    (tmp_path / "ens1f0").mkdir()
    with pytest.raises(gpunetio.ConfigError, match=r"Write \./lo for the file"):
        parse("lo", None)
    assert parse("ens1f0", None) == Interface("ens1f0", 2)


@pytest.mark.parametrize(
    ("source", "sink", "words"),
    [
        (None, "udp://host:1", "pass source="),
        ("udp://host:1", "out.pcap", "second device"),
        ("lo", "out.pcap", "second device"),
        (None, "lo", r"Write \./lo"),
        (None, "239.1.2.3:4991", "an address"),
        (None, "new/", "names a directory"),
        ("a\0.pcap", None, "null character"),
        (None, "a\0.pcap", "null character"),
    ],
)
def test_what_can_never_work(source, sink, words):
    with pytest.raises(gpunetio.ConfigError, match=words):
        parse(source, sink)
