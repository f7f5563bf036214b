// The little that the CPU does for queues that a NIC executes itself.
#include "mlx5_rings.hpp"
#include "native.h"

namespace {

// Stricter than a release fence: it also drains write-combining buffers, and covers a device's view of memory.
void fence_for_device() {
#ifdef __x86_64__
    asm volatile("sfence" ::: "memory");
#else
    asm volatile("dsb st" ::: "memory");
#endif
}

uint32_t first_error(uint64_t cqes, uint32_t depth) {
    uint32_t found = 0;
    for (uint32_t slot = 0; slot < depth; ++slot) {
        auto* cqe = reinterpret_cast<const uint8_t*>(cqes) + slot * GPUNETIO_MLX5_CQE_BYTES;
        // Acquires the syndrome, which the NIC writes first.
        uint8_t kind = __atomic_load_n(cqe + GPUNETIO_MLX5_CQE_BYTES - 1, __ATOMIC_ACQUIRE) >> 4;
        if (kind != GPUNETIO_MLX5_REQUESTER_ERROR && kind != GPUNETIO_MLX5_RESPONDER_ERROR) continue;
        found = gpunetio::mlx5::read32(cqe + GPUNETIO_MLX5_CQE_SYNDROMES) & 0xffff;
        if (uint8_t(found) != GPUNETIO_MLX5_FLUSHED) break;
    }
    return found;
}

}  // namespace

uint64_t gpunetio_mlx5_ring(void* context, uint64_t, uint64_t end) {
    const auto& assist = *static_cast<gpunetio_mlx5_assist*>(context);
    __atomic_store_n(reinterpret_cast<uint32_t*>(assist.record), htobe32(end & 0xffff), __ATOMIC_RELEASE);
    fence_for_device();  // a NIC that is rung must find the record new
    *reinterpret_cast<volatile uint64_t*>(assist.doorbell) = htobe64((end & 0xffff) << 40 | assist.number << 8);
    fence_for_device();  // or the store could sit in a write-combining buffer
    return end;
}

uint32_t gpunetio_mlx5_first_error(uint64_t send_cqes, uint64_t receive_cqes, uint32_t depth) {
    uint32_t send = first_error(send_cqes, depth);
    if (send && uint8_t(send) != GPUNETIO_MLX5_FLUSHED) return send;
    uint32_t receive = first_error(receive_cqes, depth);
    return receive ? receive : send;
}
