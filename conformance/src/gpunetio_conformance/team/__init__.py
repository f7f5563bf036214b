"""The tests of the team family."""
