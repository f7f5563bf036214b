"""Which candidate opens, and the reasons given for the others."""

import warnings
from pathlib import Path

import pytest

import gpunetio
from gpunetio.backend import Candidate, NicLink, Section, Tier

pytestmark = [pytest.mark.usefixtures("no_config"), pytest.mark.filterwarnings("error::gpunetio.FallbackWarning")]

CARD = Candidate("card", Tier.DIRECT)


class WithDriver(Section):
    driver: str = "auto"


def info(**keywords):
    with gpunetio.open("rdma", executor="cpu", **keywords) as dev:
        return dev.info


def reasons(**keywords):
    return {candidate.label: candidate.reason for candidate in info(**keywords).candidates}


def refusal(**keywords):
    with pytest.raises(gpunetio.Unavailable) as caught:
        info(**keywords)
    return str(caught.value)


def test_with_no_card_soft_is_chosen_quietly_and_each_better_one_has_a_reason():
    chosen = info()
    assert (chosen.backend, chosen.driver, chosen.tier) == ("verbs_open", "soft", "host_only")
    better = chosen.candidates[: [one.label for one in chosen.candidates].index("verbs_open/soft")]
    assert {"mlx5", "proxy"} <= {one.driver for one in better}
    assert all(one.reason for one in better)


def test_ranking_is_by_tier_then_priority_then_distance(stub):
    stub("aa", Candidate("near", Tier.PROXY), Candidate("local", Tier.HOST_ONLY), priority=99)
    stub("bb", Candidate("near", Tier.DIRECT), priority=1)
    stub("cc", Candidate("far", Tier.DIRECT, distance=9), Candidate("near", "direct", distance=2), priority=2)
    usable = [label for label, reason in reasons().items() if not reason]
    assert usable[:6] == ["cc/near", "cc/far", "bb/near", "aa/near", "aa/local", "verbs_open/soft"]
    assert (info().backend, info().driver) == ("cc", "near")


def test_a_list_is_tried_in_its_own_order_and_admits_no_other(stub):
    stub("best", CARD)
    stub("out", CARD.unavailable("it is unplugged", "Plug it in."))
    stub("gone", CARD.unavailable("it melted."))
    assert info(backend=["out", "verbs_open", "best"]).backend == "verbs_open"
    assert refusal(backend=["out", "gone"]).splitlines()[1:] == [
        "  out/card: it is unplugged. Plug it in.",
        "  gone/card: it melted.",
    ]


def test_a_named_backend_never_falls_back(stub):
    stub("out", CARD.unavailable("it is unplugged"))
    stub("other", families={})
    assert "it is unplugged" in refusal(backend="out")
    assert "does not serve the rdma family" in refusal(backend="other")
    assert "other" not in reasons()


def test_a_named_driver_never_falls_back_to_another_driver_or_backend(stub):
    stub("best", CARD)
    message = refusal(backends={"verbs_open": {"driver": "mlx5"}})
    assert "verbs_open/soft: the config names the driver 'mlx5'" in message
    assert "best/card: the config names a driver of verbs_open" in message
    assert info(backends={"verbs_open": {"driver": "soft"}}).driver == "soft"


def test_a_named_driver_whose_backend_does_not_load_never_falls_back(install):
    install(backends={"broken": "absent_module:Backend"})
    assert "No module named 'absent_module'" in refusal(backends={"broken": {"driver": "card"}})


def test_naming_the_driver_of_an_added_backend_leaves_the_main_choice_free(stub):
    stub("extra", config_model=WithDriver)
    chosen = info(also="extra", backends={"extra": {"driver": "copy"}})
    assert (chosen.backend, [one.label for one in chosen.also]) == ("verbs_open", ["extra/copy"])


def test_an_added_backend_works_or_raises(stub):
    stub("out", CARD.unavailable("it is unplugged"))
    assert "it is unplugged" in refusal(also="out")
    assert info(also="verbs_open").also == ()


def test_added_backends_are_few_and_speak_different_protocols(stub):
    for name in ("aa", "bb", "cc"):
        stub(name)
    with pytest.raises(gpunetio.ConfigError, match="second backend that speaks 'lax'"):
        info(also=["aa", "bb"])
    with pytest.raises(gpunetio.ConfigError, match="at most 2"):
        info(also=["aa", "bb", "cc"])


def test_require_passes_over_what_lacks_a_capability(stub):
    stub("best", Candidate("card", Tier.DIRECT, capabilities=frozenset({"network"}), hardware_present=True))
    assert info(require="network").backend == "best"
    assert reasons(require=["send", "get"])["best/card"] == "it lacks the required get, send"
    assert "verbs_open/soft: it lacks the required network" in refusal(require=["network", "get"])


@pytest.mark.parametrize(("nic", "port"), [("auto", "nic_1:1"), ("nic_10:2", "nic_10:2"), ("nic_10", "nic_10:1")])
def test_nic_names_a_card_or_a_port(stub, nic, port):
    ports = enumerate(["nic_1:1", "nic_10:1", "nic_10:2"])
    stub(
        "best", *(Candidate("card", Tier.DIRECT, nic=name, distance=far, hardware_present=True) for far, name in ports)
    )
    assert info(nic=nic).nic == port


def test_a_named_nic_never_falls_back():
    assert "it is not the NIC named, 'nic_7'" in refusal(nic="nic_7")


def test_passing_over_hardware_warns_with_the_reason_and_remedy(stub):
    stub("best", Candidate("card", Tier.DIRECT, reason="no library", remedy="Install it.", hardware_present=True))
    with pytest.warns(gpunetio.FallbackWarning, match="(?s)Using verbs_open/soft.*no library. Install it.") as caught:
        info()
    assert caught[0].filename == __file__


def test_a_card_in_sysfs_that_cannot_be_used_warns_unless_soft_was_named():
    Path("sys/class/infiniband/fake_0").mkdir(parents=True)
    with pytest.warns(gpunetio.FallbackWarning, match="fake_0"):
        assert info().driver == "soft"
    assert info(backends={"verbs_open": {"driver": "soft"}}).driver == "soft"


def test_the_next_port_is_tried_when_one_does_not_open(stub):
    def open_port(self, candidate, request):
        if candidate.data == "denied":
            raise gpunetio.Unavailable("The doorbell page was denied.")
        return super(type(self), self).open(candidate, request)

    ports = [Candidate("card", Tier.DIRECT, nic="a", data="denied"), Candidate("card", Tier.DIRECT, nic="b")]
    stub("best", *ports, open=open_port)
    with pytest.warns(gpunetio.FallbackWarning, match="on a: it did not open: The doorbell page was denied"):
        assert info().nic == "b"


def test_candidates_with_one_label_are_all_kept(stub):
    stub("best", CARD.unavailable("too slow"), Candidate("card", Tier.DIRECT, distance=1), CARD.unavailable("too hot"))
    assert [one.reason for one in info().candidates if one.backend == "best"] == ["too slow", "too hot", ""]
    assert info().backend == "best"


def test_a_warning_made_an_error_leaves_no_driver_open(stub):
    import lax_backend

    closed = []
    device = type("Watched", (lax_backend.Device,), {"close": lambda self: closed.append(self)})()
    unusable = Candidate("card", Tier.DIRECT, reason="no library", hardware_present=True)
    stub("best", unusable, Candidate("slow", Tier.PROXY), open=lambda *_: device)
    with warnings.catch_warnings(action="error"), pytest.raises(gpunetio.FallbackWarning):
        info()
    assert closed == [device]


def test_a_plugins_links_are_ranked_and_only_the_best_untried_one_is_opened(stub):
    opened = []

    def open_port(self, candidate, request):
        opened.append(candidate.nic)
        if candidate.nic == "fastest":
            raise gpunetio.Unavailable("Its fuse has blown. Replace it.")
        device = super(type(self), self).open(candidate, request)
        device.capabilities, device.fallback = {"get"}, "it has one lane"
        return device

    speeds = {"slow": 100, "fast": 200, "fastest": 400}
    links = [NicLink(name, gbps=gbps) for name, gbps in speeds.items()]
    stub(
        "best", *(Candidate("card", Tier.DIRECT, nic=one.name, link=one, untried=True) for one in links), open=open_port
    )
    with pytest.warns(gpunetio.FallbackWarning, match="fast: it has one lane"):
        chosen = info(require="get")
    assert (opened, chosen.nic, chosen.capabilities) == (["fastest", "fast"], "fast", {"get"})
    seen = [(one.reason, one.remedy, one.untried) for one in chosen.candidates if one.backend == "best"]
    assert seen == [("Its fuse has blown", "Replace it.", False), ("", "", False), ("", "", True)]
