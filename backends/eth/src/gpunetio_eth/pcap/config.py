"""[backends.eth.pcap]. Each limit is 0 for none."""

from pydantic import Field

from gpunetio.backend import Section

LARGEST, LONGEST_SECONDS = 2**62, 10**9


class PcapConfig(Section):
    reassemble: bool = True  # IP fragments, as a socket does
    passes: int = Field(default=1, ge=0, le=LARGEST)  # of each receiver through the source
    most_packets: int = Field(default=0, ge=0, le=LARGEST)  # that a receiver gets
    most_seconds: float = Field(default=0, ge=0, le=LONGEST_SECONDS)  # of the packets' own times, from its first
    rotate_bytes: int = Field(default=0, ge=0, le=LARGEST)  # in each of the sink's files, before any compression
    rotate_seconds: float = Field(default=0, ge=0, le=LONGEST_SECONDS)
    keep_files: int = Field(default=0, ge=0, le=LARGEST)  # the newest of those
