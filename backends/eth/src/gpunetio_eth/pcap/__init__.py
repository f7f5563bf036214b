"""The pcap driver: capture files and pipes, plain or compressed."""
