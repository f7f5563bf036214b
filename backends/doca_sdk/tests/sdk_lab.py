"""Opens devices as a user would, in a process that has the stand-in SDK and the ConnectX double."""

from backends.verbs_open.tests import cards

from .stand_in import StandIn


class SdkLab(cards.Lab):
    """A process keeps the SDK that it first loads, so a lab has one: `sdk`, shaped by the keywords of StandIn."""

    def __init__(self, folder, environment=None, **shape):
        self.sdk = StandIn(folder / "sdk", **shape)
        super().__init__(folder, self.sdk.env | (environment or {}))

    def machine(self, devices=None, *, sdk=None, **more):
        """`sdk` is the stand-in's run-time knobs. It also empties both logs."""
        super().machine(devices, **more)
        self.sdk.log_path.unlink(missing_ok=True)
        self._variables |= StandIn.variables(**(sdk or {}))

    def open(self, work=None, *, backend="doca_sdk", nic=None, executor="cpu", **config):
        """`work` is given the open device, and `config` is [backends.doca_sdk]."""
        keywords = {"backend": backend, "nic": nic, "executor": executor, "backends": {"doca_sdk": config}}
        return self.call(cards._open, work, keywords)

    def faults(self):
        """Every violation and leak, in the stand-in or beneath it."""
        return self.sdk.violations() + self.sdk.leaks() + self.double.leaks() + self.double.log("stray_doorbell")
