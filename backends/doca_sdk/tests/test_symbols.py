"""Our declarations, against a program that is linked with the real SDK. An ELF file has names, but no types."""

import re

import pytest

from gpunetio_doca_sdk.sdk import declarations, locate

from . import nixl_imports

# The calls that the plugin does not import, by where we saw them instead.
OTHER_EVIDENCE = {
    "the SDK wrapper of NVIDIA's open GPUNetIO 3.0 looks them up in the SDK": """
        doca_umem_create doca_verbs_cq_get_wq doca_verbs_qp_get_wq doca_verbs_qp_get_dbr_addr doca_verbs_qp_get_uar_addr
        doca_verbs_ah_attr_set_traffic_class doca_verbs_ah_attr_set_sl doca_verbs_qp_attr_set_pkey_index
        doca_verbs_qp_init_attr_set_ordering_semantic doca_verbs_qp_init_attr_set_send_dbr_mode
        doca_verbs_qp_query doca_verbs_qp_attr_get_current_state
    """,
    "a later release of that wrapper does": """
        doca_verbs_cc_group_attr_create doca_verbs_cc_group_attr_destroy doca_verbs_cc_group_attr_set_hint
        doca_verbs_cc_group_create doca_verbs_cc_group_destroy doca_verbs_qp_attr_set_cc_group
        doca_verbs_cq_attr_set_external_dbr_umem
    """,
    "public programs for the SDK call them": "doca_verbs_context_destroy doca_verbs_pd_destroy",
    "public copies of the SDK's headers declare them": """
        doca_version_runtime doca_error_get_name doca_verbs_ah_attr_set_udp_sport
    """,
}


def declared():
    """The soname in which the loader looks for each name."""
    groups = [*declarations.REQUIRED.items(), *(("libdoca_verbs", text) for text in declarations.OPTIONAL.values())]
    return {name: file + locate.SUFFIXES[0] for file, text in groups for name in re.findall(r"(doca_\w+)\(", text)}


def imported():
    """The soname and symbol version of each name."""
    libraries = nixl_imports.recorded().items()
    return {name: (file, version) for file, by in libraries for version, names in by.items() for name in names}


def test_we_load_the_libraries_that_the_plugin_needs_by_their_sonames_and_in_its_order():
    assert [name + locate.SUFFIXES[0] for name in declarations.REQUIRED] == list(nixl_imports.recorded())


def test_each_call_is_looked_up_in_the_library_that_exports_it():
    ours, theirs = declared(), imported()
    both = ours.keys() & theirs.keys()
    assert {name: ours[name] for name in both} == {name: theirs[name][0] for name in both}


def test_each_call_that_the_plugin_does_not_import_has_other_evidence():
    assert sorted(declared().keys() - imported().keys()) == sorted(" ".join(OTHER_EVIDENCE.values()).split())


def test_only_three_calls_have_a_stable_symbol_version():
    """docs/doca.md says so. The loader asks for no version, and so gets the library's default."""
    versions = {name: version for name, (_, version) in imported().items() if name in declared()}
    stable = {name for name, version in versions.items() if version == "DOCA_2"}
    assert stable == {"doca_dev_close", "doca_error_get_descr", "doca_rdma_bridge_open_dev_from_pd"}
    assert set(versions.values()) == {"DOCA_2", "EXPERIMENTAL", ""}


@pytest.mark.thorough  # the wheel unpacks to 300 MB
def test_the_recording_is_what_the_wheel_s_plugin_imports(missing_tool):
    if remedy := nixl_imports.missing():
        missing_tool(remedy)
    assert list(nixl_imports.read().items()) == list(nixl_imports.recorded().items())
