"""gpunetio explain: merges a folder of dumps into causes."""
