// A short cut for the stand-in of the DOCA SDK, which writes no firmware commands: it sends the kernel's own
// commands on the context's descriptor, with a user handle of 0 and these flags in mlx5_ib_create_qp.
#pragma once

#include <cstdint>

namespace card {

// The entries may lie in GPU memory. As for every object whose user handle is 0, failures raise no event.
constexpr uint32_t DEVX_QUEUE = 1u << 30;

// The doorbell alone says how far to send. A store to memory hides the one before, which a store to a card does not,
// so each such queue gets a register of its own: the response's bfreg_index is its offset in the page.
constexpr uint32_t DEVX_NO_SEND_RECORD = 1u << 31;

}  // namespace card
