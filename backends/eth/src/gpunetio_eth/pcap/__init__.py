"""The pcap driver: capture files, read and written by libpcap."""
