"""The proxy driver: a native thread (csrc/proxy) turns kernels' entries into ibv_post_send on any RC card."""
