"""Has `gpunetio doctor` check the folder where this site keeps its captures."""

import os

from gpunetio.backend import Finding
from gpunetio.hooks import hookimpl


@hookimpl
def gpunetio_doctor_checks():
    folder = os.environ.get("SITE_SCRATCH", "/scratch")
    if os.path.isdir(folder) and os.access(folder, os.W_OK):
        return [Finding("scratch", "ok", f"{folder} is writable.")]
    return [Finding("scratch", "warning", f"{folder} is no writable folder.", "Mount it, or set SITE_SCRATCH.")]
