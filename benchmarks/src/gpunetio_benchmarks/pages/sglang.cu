// SGLang's two kernels for its host cache, from its wheel's headers, with the settings that its Python gives them.
#include <kvcacheio/hicache.cuh>
#include <kvcacheio/hicache_tma.cuh>
using namespace sglang;

constexpr uint32_t kPageBytes = 4096, kThreads = 1024, kQuota = 2;
using Tma = HiCacheTmaKernel<32 * 1024, 6, 4, 4>;

extern "C" int by_registers(void* dst, void* src, const int* to, const int* from, uint32_t count, cudaStream_t stream) {
    const HicacheKernelParams params{dst, nullptr, to, src, nullptr, from, kPageBytes, kPageBytes, count};
    hicache_transfer_per_layer<int32_t, kPageBytes, 1, kQuota, kThreads, true><<<kQuota, kThreads, 0, stream>>>(params);
    return cudaStreamSynchronize(stream) | cudaGetLastError();
}

template <int blocks>
int by_tma(void* dst, void* src, const int* to, const int* from, uint32_t count, cudaStream_t stream) {
    constexpr auto kernel = Tma::kernel<int32_t>;
    static const auto refusal = cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, sizeof(Tma::Smem));
    const HicacheTmaParams params{src, nullptr, dst, nullptr, from, to, kPageBytes, kPageBytes, kPageBytes, count, 1,
                                  Tma::units_per_row_magic(kPageBytes)};
    kernel<<<blocks, Tma::kThreads, sizeof(Tma::Smem), stream>>>(params);
    return refusal | cudaStreamSynchronize(stream) | cudaGetLastError();
}

extern "C" int by_tma_on_2(void* dst, void* src, const int* to, const int* from, uint32_t count, cudaStream_t stream) {
    return by_tma<2>(dst, src, to, from, count, stream);
}

extern "C" int by_tma_on_4(void* dst, void* src, const int* to, const int* from, uint32_t count, cudaStream_t stream) {
    return by_tma<4>(dst, src, to, from, count, stream);
}
