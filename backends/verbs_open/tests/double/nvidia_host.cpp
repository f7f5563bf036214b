// Makes and connects two QPs with NVIDIA's open GPUNetIO, in the order and with the masks that NCCL uses.
#include <cstdio>
#include <cstring>

#include <doca_gpunetio_host.h>

// Its library exports none of its functions, so the caller finds them.
static void* (*find)(const char* name);
#define DOCA(name, ...) \
    if (reinterpret_cast<decltype(&doca_##name)>(find("doca_" #name))(__VA_ARGS__)) return "doca_" #name

struct Wanted {  // as in nvidia.py
    ibv_pd* pd;
    const char* bus_id;
    int handler, registration, collapsed, wqes, lid, gid_index, mtu, timeout, retries, rnr_timer, reads;
    uint8_t gid[16];
};

static doca_gpu_t* gpu;
static doca_dev_t* nic;
static doca_gpu_verbs_qp_hl* ends[2];

static const char* connect(const Wanted& wanted, doca_verbs_qp_t* qp, doca_verbs_qp_t* peer) {
    doca_verbs_ah_attr_t* path;
    doca_verbs_qp_attr_t* to;
    doca_verbs_gid gid;
    uint32_t number;
    memcpy(gid.raw, wanted.gid, sizeof gid.raw);
    DOCA(verbs_qp_get_qpn, peer, &number);
    DOCA(verbs_ah_attr_create, nic, &path);
    DOCA(verbs_ah_attr_set_addr_type, path, wanted.lid ? DOCA_VERBS_ADDR_TYPE_IB_NO_GRH : DOCA_VERBS_ADDR_TYPE_IPv4);
    DOCA(verbs_ah_attr_set_dlid, path, wanted.lid);
    DOCA(verbs_ah_attr_set_gid, path, gid);
    DOCA(verbs_ah_attr_set_sgid_index, path, wanted.gid_index);
    DOCA(verbs_ah_attr_set_hop_limit, path, 255);
    DOCA(verbs_qp_attr_create, &to);
    DOCA(verbs_qp_attr_set_ah_attr, to, path);
    DOCA(verbs_qp_attr_set_dest_qp_num, to, number);
    DOCA(verbs_qp_attr_set_port_num, to, 1);
    DOCA(verbs_qp_attr_set_path_mtu, to, doca_verbs_mtu_size(wanted.mtu));
    DOCA(verbs_qp_attr_set_rq_psn, to, 1234);
    DOCA(verbs_qp_attr_set_sq_psn, to, 1234);
    DOCA(verbs_qp_attr_set_ack_timeout, to, wanted.timeout);
    DOCA(verbs_qp_attr_set_retry_cnt, to, wanted.retries);
    DOCA(verbs_qp_attr_set_rnr_retry, to, 7);
    DOCA(verbs_qp_attr_set_min_rnr_timer, to, wanted.rnr_timer);
    DOCA(verbs_qp_attr_set_max_rd_atomic, to, wanted.reads);
    DOCA(verbs_qp_attr_set_max_dest_rd_atomic, to, wanted.reads);
    DOCA(verbs_qp_attr_set_allow_remote_write, to, 1);
    DOCA(verbs_qp_attr_set_allow_remote_read, to, 1);
    DOCA(verbs_qp_attr_set_atomic_mode, to, DOCA_VERBS_QP_ATOMIC_MODE_IB_SPEC);
#define A(name) DOCA_VERBS_QP_ATTR_##name
    DOCA(verbs_qp_attr_set_next_state, to, DOCA_VERBS_QP_STATE_INIT);
    DOCA(verbs_qp_modify, qp, to,
         A(NEXT_STATE) | A(ALLOW_REMOTE_WRITE) | A(ALLOW_REMOTE_READ) | A(PKEY_INDEX) | A(PORT_NUM));
    DOCA(verbs_qp_attr_set_next_state, to, DOCA_VERBS_QP_STATE_RTR);
    DOCA(verbs_qp_modify, qp, to,
         A(NEXT_STATE) | A(RQ_PSN) | A(DEST_QP_NUM) | A(PATH_MTU) | A(AH_ATTR) | A(MIN_RNR_TIMER) | A(ATOMIC_MODE) |
             A(MAX_DEST_RD_ATOMIC));
    DOCA(verbs_qp_attr_set_next_state, to, DOCA_VERBS_QP_STATE_RTS);
    DOCA(verbs_qp_modify, qp, to,
         A(NEXT_STATE) | A(SQ_PSN) | A(ACK_TIMEOUT) | A(RETRY_CNT) | A(RNR_RETRY) | A(MAX_QP_RD_ATOMIC));
    DOCA(verbs_qp_attr_destroy, to);
    DOCA(verbs_ah_attr_destroy, path);
    return nullptr;
}

// Each of these returns the name of the call that failed, or null.
extern "C" {

const char* open_pair(void* (*finder)(const char*), const Wanted* wanted) {
    find = finder;
    DOCA(gpu_create, wanted->bus_id, &gpu);
    DOCA(verbs_dev_open, wanted->pd, &nic);
    doca_gpu_verbs_qp_init_attr_hl shape{};
    shape.gpu_dev = gpu, shape.net_dev = nic, shape.ibpd = wanted->pd;
    shape.sq_nwqe = wanted->wqes;
    shape.nic_handler = doca_gpu_dev_verbs_nic_handler(wanted->handler);
    shape.mreg_type = doca_gpu_verbs_mem_reg_type(wanted->registration);
    shape.cq_collapsed = wanted->collapsed;
    shape.cq_type = wanted->collapsed ? DOCA_GPUNETIO_VERBS_CQ_64B_COLLAPSED : DOCA_GPUNETIO_VERBS_CQ_64B;
    for (auto& end : ends) DOCA(gpu_verbs_create_qp_hl, &shape, &end);
    const char* failed = connect(*wanted, ends[0]->qp, ends[1]->qp);
    return failed ? failed : connect(*wanted, ends[1]->qp, ends[0]->qp);
}

// Of the first QP: what a kernel takes, its number, its WQEs and CQEs, and the word that its device code rings.
const char* describe(uint64_t* out) {
    doca_gpu_dev_verbs_qp* on_gpu;
    DOCA(gpu_verbs_get_qp_dev, ends[0]->qp_gverbs, &on_gpu);
    const doca_gpu_dev_verbs_qp& qp = *ends[0]->qp_gverbs->qp_cpu;
    out[0] = uint64_t(on_gpu), out[1] = qp.sq_num, out[2] = uint64_t(qp.sq_wqe_daddr);
    out[3] = uint64_t(qp.cq_sq.cqe_daddr), out[4] = uint64_t(qp.sq_db);
    return nullptr;
}

const char* ring_for_kernel() {
    bool moved;
    DOCA(gpu_verbs_cpu_proxy_progress, ends[0]->qp_gverbs, &moved);
    return nullptr;
}

const char* close_pair() {
    for (auto* end : ends) DOCA(gpu_verbs_destroy_qp_hl, end);
    DOCA(verbs_dev_close, nic);
    DOCA(gpu_destroy, gpu);
    return nullptr;
}

}  // extern "C"
