"""An agent in plain pyverbs. It imports nothing of gpunetio's, so the distribution's Python can run it."""
