"""The ranks of a team, which do what the team family's tests order, on this host or the other."""
