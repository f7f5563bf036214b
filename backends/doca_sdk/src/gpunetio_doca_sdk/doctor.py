"""doca_sdk's part of `gpunetio doctor`. verbs_open checks the cards, for both."""

from collections.abc import Iterator

from gpunetio import Unavailable
from gpunetio.backend import Finding, Request
from gpunetio_doca_sdk.sdk import declarations, loader
from gpunetio_doca_sdk.sdk.locate import NoSdk, locate

CHECK = "DOCA SDK"


def findings(request: Request) -> Iterator[Finding]:
    try:
        place = locate(request.config.path)
        sdk = loader.load(place)
    except NoSdk:
        yield Finding(CHECK, "ok", "None is installed, and verbs_open needs none.")
    except Unavailable as error:
        reason, _, remedy = str(error).rpartition(". ")
        yield Finding(CHECK, "warning", f"{reason[0].upper()}{reason[1:]}.", remedy)
    else:
        found = ", ".join(sorted(sdk.features)) or "none"
        lacking = ", ".join(sorted(declarations.OPTIONAL.keys() - sdk.features))
        features = f"Optional features: {found}{f'; not {lacking}' if lacking else ''}."
        yield Finding(CHECK, "ok", f"Version {sdk.version} in {sdk.file.parent}, from {place.origin}. {features}")
