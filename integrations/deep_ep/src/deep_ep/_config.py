"""deep_ep.Config."""

from dataclasses import dataclass

RANKS_ON_A_NODE = 8  # as DeepEP assumes


@dataclass(frozen=True)
class Config:
    """Only `num_sms` has an effect. The rest tune DeepEP's queues, which this has none of."""

    num_sms: int = 20
    num_max_nvl_chunked_send_tokens: int = 6
    num_max_nvl_chunked_recv_tokens: int = 256
    num_max_rdma_chunked_send_tokens: int = 6
    num_max_rdma_chunked_recv_tokens: int = 256

    def get_nvl_buffer_size_hint(self, hidden_bytes: int, num_ranks: int) -> int:
        """Any number serves: the normal calls make their memory to measure. Callers compare this one, to learn whether
        a buffer will do, so it grows as DeepEP's does."""
        return hidden_bytes * num_ranks * self.num_max_nvl_chunked_recv_tokens

    def get_rdma_buffer_size_hint(self, hidden_bytes: int, num_ranks: int) -> int:
        """Likewise. It is 0 for one node."""
        return hidden_bytes * num_ranks * self.num_max_rdma_chunked_recv_tokens * (num_ranks > RANKS_ON_A_NODE)
