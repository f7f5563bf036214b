"""Races with a process for each rank. Each side is a torchrun job of its own, which this process gives its turns."""
