"""The udp driver: UDP sockets, which need no privilege. It makes up Ethernet and IP headers for kernels."""
