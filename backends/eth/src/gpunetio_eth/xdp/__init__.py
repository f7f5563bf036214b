"""The xdp driver: AF_XDP sockets on any Linux interface."""
