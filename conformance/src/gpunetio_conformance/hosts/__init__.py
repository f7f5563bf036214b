"""The rdma suite between two hosts. session.py says how the parts fit."""
