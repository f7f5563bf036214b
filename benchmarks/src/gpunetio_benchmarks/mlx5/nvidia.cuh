// The baseline: NVIDIA's open GPUNetIO `put`, from the headers in the nvidia-nccl wheel.
#include <type_traits>

#include "posting.cuh"

#define ACCESS_ONCE(x) (*(volatile std::remove_reference_t<decltype(x)>*)&(x))
// NVRTC drops the `packed` attributes of this header, which would change the entries' layout.
#pragma pack(push, 1)
#include <common/doca_gpunetio_verbs_def.h>
#pragma pack(pop)
#include <device/doca_gpunetio_dev_verbs_onesided.cuh>

static_assert(DOCA_GPUNETIO_VERSION_MAJOR >= 5, "The baseline is open GPUNetIO 5: install nvidia-nccl-cu13 2.32.7 or later.");
static_assert(sizeof(doca_gpunetio_ib_mlx5_wqe_ctrl_seg) == 16 && sizeof(doca_gpu_dev_verbs_wqe) == 64, "misaligned entries");

struct alignas(1024) Qp : doca_gpu_dev_verbs_qp {};
static_assert(sizeof(Qp) == 1024, "posting.py allots this much");

// A block for each queue.
extern "C" __global__ void prepare(Qp* qps, const QueueMemory* queues, uint32_t depth, uint32_t number) {
    Qp* qp = qps + blockIdx.x;
    const auto [entries, completions, record, doorbell] = queues[blockIdx.x];
    using gpunetio::platform::swap_bytes;
    qp->sq_num = number;
    qp->sq_num_shift8 = number << 8;
    qp->sq_num_shift8_be = swap_bytes(number << 8);
    qp->sq_num_shift8_be_1ds = swap_bytes(number << 8 | 1);
    qp->sq_num_shift8_be_2ds = swap_bytes(number << 8 | 2);
    qp->sq_num_shift8_be_3ds = swap_bytes(number << 8 | 3);
    qp->sq_num_shift8_be_4ds = swap_bytes(number << 8 | 4);
    qp->sq_wqe_num = depth;
    qp->sq_wqe_mask = depth - 1;
    qp->sq_wqe_daddr = reinterpret_cast<uint8_t*>(entries);
    qp->sq_dbrec = reinterpret_cast<__be32*>(record);
    qp->sq_db = reinterpret_cast<uint64_t*>(doorbell);
    qp->nic_handler = DOCA_GPUNETIO_VERBS_NIC_HANDLER_GPU_SM_DB;
    qp->cq_sq.cqe_daddr = reinterpret_cast<uint8_t*>(completions);
    qp->cq_sq.cqe_num = depth;
    qp->cq_sq.cqe_mask = depth - 1;
    qp->cq_sq.cqe_size = 64;
    qp->cq_sq.cq_type = DOCA_GPUNETIO_VERBS_CQ_64B;
    // Its poll looks at the owner bit alone, so empty completions must start as the other lap's.
    for (uint32_t slot = 0; slot < depth; ++slot) qp->cq_sq.cqe_daddr[slot * 64 + 63] = 0xf1;
}

// The sharing mode and the doorbell and completion types are fixed at compile time, which is its fastest form.
template <doca_gpu_dev_verbs_resource_sharing_mode mode, doca_gpu_dev_verbs_exec_scope scope, bool waits>
__device__ void post(Qp* qps, unsigned count, uint64_t base, unsigned rounds, Tally* tally) {
    constexpr auto handler = DOCA_GPUNETIO_VERBS_NIC_HANDLER_GPU_SM_DB;
    Qp* qp = qps + blockIdx.x % count;
    const uint64_t at = base + begin_posting(tally);
    for (unsigned round = 0; round < rounds; ++round) {
        doca_gpu_dev_verbs_ticket_t ticket;
        doca_gpu_dev_verbs_put<mode, handler, scope, DOCA_GPUNETIO_VERBS_CQ_64B>(qp, {at, 1}, {at, 1}, kMessageBytes, &ticket);
        if (waits) doca_gpu_dev_verbs_wait<mode, handler, DOCA_GPUNETIO_VERBS_CQ_64B>(qp, ticket);
    }
}

#define KERNEL(name, mode, scope, waits)                                                                          \
    extern "C" __global__ void name(Qp* qps, unsigned count, uint64_t base, unsigned rounds, Tally* tally) {      \
        post<DOCA_GPUNETIO_VERBS_RESOURCE_SHARING_MODE_##mode, DOCA_GPUNETIO_VERBS_EXEC_SCOPE_##scope, waits>(    \
            qps, count, base, rounds, tally);                                                                     \
    }
#define KERNELS(name, mode)                   \
    KERNEL(name##_thread, mode, THREAD, false) \
    KERNEL(name##_warp, mode, WARP, false)     \
    KERNEL(name##_waiting, mode, THREAD, true)

KERNELS(gpu, GPU)
KERNELS(block, CTA)
KERNELS(exclusive, EXCLUSIVE)
