"""What the drivers that keep packets in host memory share: pcap, udp and xdp."""
