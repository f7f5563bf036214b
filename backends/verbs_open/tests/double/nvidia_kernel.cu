// Moves data with the device code of NVIDIA's open GPUNetIO.
#include <doca_gpunetio_device.h>

// In each round, each thread puts a message of its own with a signal, gets it back, and waits.
extern "C" __global__ void there_and_back(doca_gpu_dev_verbs_qp* qp, uint64_t source, uint64_t far, uint64_t back,
                                          uint64_t signal, uint64_t big_endian_key, uint64_t bytes, uint64_t rounds) {
    auto at = [&](uint64_t address) { return doca_gpu_dev_verbs_addr{address, __be32(big_endian_key)}; };
    uint64_t threads = gridDim.x * blockDim.x, fetched = signal + 8;
    for (uint64_t round = 0; round < rounds; round++) {
        uint64_t offset = (round * threads + blockIdx.x * blockDim.x + threadIdx.x) * bytes;
        doca_gpu_dev_verbs_ticket_t ticket;
        doca_gpu_dev_verbs_put_signal<DOCA_GPUNETIO_VERBS_SIGNAL_OP_ADD>(
            qp, at(far + offset), at(source + offset), bytes, at(signal), at(fetched), 3, &ticket);
        doca_gpu_dev_verbs_get(qp, at(far + offset), at(back + offset), bytes, at(fetched), &ticket);
        doca_gpu_dev_verbs_wait(qp, ticket);
    }
    // With a collapsed CQ a wait ends once the WQE before its own has completed, so one more follows the last get.
    doca_gpu_dev_verbs_ticket_t last;
    doca_gpu_dev_verbs_get(qp, at(signal), at(fetched), 8, at(fetched), &last);
    doca_gpu_dev_verbs_wait(qp, last);
}
