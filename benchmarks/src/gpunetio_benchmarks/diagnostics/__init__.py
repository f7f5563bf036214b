"""What seeing inside costs: the recorder, traces, the checker and explain."""
