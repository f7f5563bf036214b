"""The eth family's tests, written once for capture files, UDP sockets and interfaces."""
