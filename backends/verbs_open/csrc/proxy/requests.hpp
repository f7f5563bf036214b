// What the parts of the proxy share about work requests and their completions.
#pragma once

#include <gpunetio_verbs_open/mlx5/layout.h>
#include <gpunetio_verbs_open/verbs/abi.h>

namespace gpunetio::proxy {

// The low bits of a wr_id. A WQE's index is above them.
enum Purpose : uint64_t { kWqe, kReceive, kImmediate, kAnswer };
constexpr unsigned kPurposeBits = 2;

inline uint64_t id_of(Purpose purpose, uint64_t index = 0) { return index << kPurposeBits | purpose; }
inline Purpose purpose_of(uint64_t id) { return Purpose(id & ((1 << kPurposeBits) - 1)); }

// Gives a request its place in a list. Only the last, and those marked afterwards, make a CQE.
inline void link(ibv_send_wr& request) { request.next = &request + 1, request.send_flags = 0; }

// Posts linked requests, or a lone one. False if the provider refuses.
inline bool post_list(ibv_qp* qp, ibv_send_wr* requests, uint64_t count) {
    requests[count - 1].next = nullptr;
    requests[count - 1].send_flags = IBV_SEND_SIGNALED;
    ibv_send_wr* refused;
    return !qp->context->ops.post_send(qp, requests, &refused);
}

inline uint32_t code_of(const ibv_wc& cqe) {
    uint32_t vendor = (cqe.vendor_err & 0xff) << 8;
    switch (cqe.status) {
        case IBV_WC_LOC_LEN_ERR: return vendor | GPUNETIO_MLX5_LOCAL_LENGTH;
        case IBV_WC_LOC_QP_OP_ERR: return vendor | GPUNETIO_MLX5_LOCAL_OPERATION;
        case IBV_WC_LOC_PROT_ERR: return vendor | GPUNETIO_MLX5_LOCAL_PROTECTION;
        case IBV_WC_BAD_RESP_ERR: return vendor | GPUNETIO_MLX5_BAD_RESPONSE;
        case IBV_WC_LOC_ACCESS_ERR: return vendor | GPUNETIO_MLX5_LOCAL_ACCESS;
        case IBV_WC_REM_INV_REQ_ERR: return vendor | GPUNETIO_MLX5_REMOTE_INVALID_REQUEST;
        case IBV_WC_REM_ACCESS_ERR: return vendor | GPUNETIO_MLX5_REMOTE_ACCESS;
        case IBV_WC_REM_OP_ERR: return vendor | GPUNETIO_MLX5_REMOTE_OPERATION;
        case IBV_WC_RETRY_EXC_ERR: return vendor | GPUNETIO_MLX5_RETRIES_EXCEEDED;
        case IBV_WC_RNR_RETRY_EXC_ERR: return vendor | GPUNETIO_MLX5_RNR_RETRIES_EXCEEDED;
        case IBV_WC_REM_ABORT_ERR: return vendor | GPUNETIO_MLX5_REMOTE_ABORT;
        default: return vendor | GPUNETIO_MLX5_NIC_FAILED;
    }
}

}  // namespace gpunetio::proxy
