"""What each device writes to `dump_dir`."""
