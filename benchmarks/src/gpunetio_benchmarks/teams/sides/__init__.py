"""What each rank of a race runs: our side, or a baseline's."""
