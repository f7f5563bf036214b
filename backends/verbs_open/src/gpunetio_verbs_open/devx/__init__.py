"""DEVX: a ConnectX's firmware commands, sent from user space. Queues that they make can lie wholly in GPU memory."""
