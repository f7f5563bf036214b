"""`gpunetio certify`: runs the suite in each setting that this machine has, and answers the open questions."""
