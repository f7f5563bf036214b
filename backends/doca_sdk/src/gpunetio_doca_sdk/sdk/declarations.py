"""The SDK's calls and constants, by library. Its objects are opaque, so each is a `void*`; `int` is a doca_error_t or
an enum. docs/doca.md says how well each signature is known."""

import enum

TYPES = """
struct doca_verbs_gid { uint8_t raw[16]; };
"""

COMMON = """
const char* doca_version_runtime(void);
const char* doca_error_get_name(int);
const char* doca_error_get_descr(int);
int doca_rdma_bridge_open_dev_from_pd(void* ibv_pd, void** dev);
int doca_dev_close(void* dev);
int doca_uar_create(void* dev, int type, void** uar);
int doca_uar_destroy(void* uar);
int doca_umem_create(void* dev, void* address, size_t size, uint32_t access, void** umem);
int doca_umem_gpu_create(void* gpu, void* dev, void* address, size_t size, uint32_t access, void** umem);
int doca_umem_destroy(void* umem);
"""

VERBS = """
int doca_verbs_bridge_verbs_context_create(void* ibv_device, uint32_t flags, void** context);
int doca_verbs_context_destroy(void* context);
int doca_verbs_pd_create(void* context, void** pd);
int doca_verbs_pd_destroy(void* pd);
void* doca_verbs_bridge_verbs_pd_get_ibv_pd(void* pd);

int doca_verbs_cq_attr_create(void** attr);
int doca_verbs_cq_attr_destroy(void* attr);
int doca_verbs_cq_attr_set_external_datapath_en(void* attr, uint8_t);
int doca_verbs_cq_attr_set_external_umem(void* attr, void* umem, uint64_t offset);
int doca_verbs_cq_attr_set_external_uar(void* attr, void* uar);
int doca_verbs_cq_attr_set_cq_size(void* attr, uint32_t);
int doca_verbs_cq_attr_set_cq_overrun(void* attr, uint8_t);
int doca_verbs_cq_create(void* context, void* attr, void** cq);
int doca_verbs_cq_destroy(void* cq);
void doca_verbs_cq_get_wq(void* cq, void** entries, uint32_t* count, uint8_t* entry_size);

int doca_verbs_qp_init_attr_create(void** attr);
int doca_verbs_qp_init_attr_destroy(void* attr);
int doca_verbs_qp_init_attr_set_external_datapath_en(void* attr, uint8_t);
int doca_verbs_qp_init_attr_set_external_uar(void* attr, void* uar);
int doca_verbs_qp_init_attr_set_external_umem(void* attr, void* umem, uint64_t offset);
int doca_verbs_qp_init_attr_set_external_dbr_umem(void* attr, void* umem, uint64_t offset);
int doca_verbs_qp_init_attr_set_pd(void* attr, void* pd);
int doca_verbs_qp_init_attr_set_send_cq(void* attr, void* cq);
int doca_verbs_qp_init_attr_set_receive_cq(void* attr, void* cq);
int doca_verbs_qp_init_attr_set_sq_wr(void* attr, uint32_t);
int doca_verbs_qp_init_attr_set_rq_wr(void* attr, uint32_t);
int doca_verbs_qp_init_attr_set_send_max_sges(void* attr, uint32_t);
int doca_verbs_qp_init_attr_set_receive_max_sges(void* attr, uint32_t);
int doca_verbs_qp_init_attr_set_qp_type(void* attr, uint32_t);
int doca_verbs_qp_create(void* context, void* attr, void** qp);
int doca_verbs_qp_destroy(void* qp);
uint32_t doca_verbs_qp_get_qpn(void* qp);
void doca_verbs_qp_get_wq(void* qp, void** sq, uint32_t* sq_count, void** rq, uint32_t* rq_count, uint32_t* rq_size);
void* doca_verbs_qp_get_dbr_addr(void* qp);
void* doca_verbs_qp_get_uar_addr(void* qp);

int doca_verbs_ah_attr_create(void* context, void** attr);
int doca_verbs_ah_attr_destroy(void* attr);
int doca_verbs_ah_attr_set_addr_type(void* attr, int);
int doca_verbs_ah_attr_set_gid(void* attr, struct doca_verbs_gid);
int doca_verbs_ah_attr_set_sgid_index(void* attr, uint8_t);
int doca_verbs_ah_attr_set_hop_limit(void* attr, uint8_t);
int doca_verbs_ah_attr_set_traffic_class(void* attr, uint8_t);
int doca_verbs_ah_attr_set_dlid(void* attr, uint32_t);
int doca_verbs_ah_attr_set_sl(void* attr, uint8_t);

int doca_verbs_qp_attr_create(void** attr);
int doca_verbs_qp_attr_destroy(void* attr);
int doca_verbs_qp_attr_set_next_state(void* attr, int);
int doca_verbs_qp_attr_set_allow_remote_write(void* attr, int);
int doca_verbs_qp_attr_set_allow_remote_read(void* attr, int);
int doca_verbs_qp_attr_set_atomic_mode(void* attr, int);
int doca_verbs_qp_attr_set_pkey_index(void* attr, uint16_t);
int doca_verbs_qp_attr_set_port_num(void* attr, uint16_t);
int doca_verbs_qp_attr_set_path_mtu(void* attr, int);
int doca_verbs_qp_attr_set_rq_psn(void* attr, uint32_t);
int doca_verbs_qp_attr_set_sq_psn(void* attr, uint32_t);
int doca_verbs_qp_attr_set_dest_qp_num(void* attr, uint32_t);
int doca_verbs_qp_attr_set_ah_attr(void* attr, void* ah_attr);
int doca_verbs_qp_attr_set_min_rnr_timer(void* attr, uint16_t);
int doca_verbs_qp_attr_set_ack_timeout(void* attr, uint16_t);
int doca_verbs_qp_attr_set_retry_cnt(void* attr, uint16_t);
int doca_verbs_qp_attr_set_rnr_retry(void* attr, uint16_t);
int doca_verbs_qp_modify(void* qp, void* attr, int mask);
"""

GPUNETIO = """
int doca_gpu_create(const char* pci_address, void** gpu);
int doca_gpu_destroy(void* gpu);
int doca_gpu_mem_alloc(void* gpu, size_t size, size_t alignment, int type, void** for_gpu, void** for_cpu);
int doca_gpu_mem_free(void* gpu, void* address);
int doca_gpu_dmabuf_fd(void* gpu, void* address, size_t size, int* fd);
"""

REQUIRED = {"libdoca_common": COMMON, "libdoca_verbs": VERBS, "libdoca_gpunetio": GPUNETIO}  # in the order to load

# In libdoca_verbs. An SDK has a feature if it has all of its calls.
OPTIONAL = {
    "ordering_semantics": "int doca_verbs_qp_init_attr_set_ordering_semantic(void* attr, int);",
    "no_record_doorbell": "int doca_verbs_qp_init_attr_set_send_dbr_mode(void* attr, int);",
    "congestion_groups": """
        int doca_verbs_cc_group_attr_create(void** attr);
        int doca_verbs_cc_group_attr_destroy(void* attr);
        int doca_verbs_cc_group_attr_set_hint(void* attr, const void* hint, size_t size);
        int doca_verbs_cc_group_create(void* context, void* attr, void** group);
        int doca_verbs_cc_group_destroy(void* group);
        int doca_verbs_qp_attr_set_cc_group(void* attr, void* group);
    """,
    "cq_record_apart": "int doca_verbs_cq_attr_set_external_dbr_umem(void* attr, void* umem, uint64_t offset);",
    "source_port": "int doca_verbs_ah_attr_set_udp_sport(void* attr, uint16_t);",
    "qp_query": """
        int doca_verbs_qp_query(void* qp, void* attr, void* init_attr);
        int doca_verbs_qp_attr_get_current_state(void* attr);
    """,
    "read_depth": """
        int doca_verbs_qp_attr_set_max_rd_atomic(void* attr, uint8_t);
        int doca_verbs_qp_attr_set_max_dest_rd_atomic(void* attr, uint8_t);
    """,
}

GPU_MEMORY = 0
UAR_NONCACHE, UAR_NONCACHE_DEDICATED = 1, 2
RING_ACCESS = 1  # local write
CQ_RECORD_BYTES = 8  # without cq_record_apart, the SDK keeps it straight after the CQEs
ALLOW_OVERRUN = 1
RELIABLE_CONNECTION = 0
NO_RECORD = 1
STANDARD_ATOMICS = 1
ORDERINGS = {"in_order": 0, "ooo_rw": 1}


class State(enum.IntEnum):
    INIT = 1
    READY_TO_RECEIVE = 2
    READY_TO_SEND = 3
    ERROR = 4


class AddressType(enum.IntEnum):
    IPV4 = 0
    IPV6 = 1
    GLOBAL_HEADER = 2
    LOCAL = 3


# The bit of doca_verbs_qp_modify's mask that goes with each doca_verbs_qp_attr_set_ call.
MASK_BITS = {
    "allow_remote_write": 0,
    "allow_remote_read": 1,
    "pkey_index": 2,
    "min_rnr_timer": 3,
    "port_num": 4,
    "next_state": 5,
    "path_mtu": 7,
    "rq_psn": 8,
    "sq_psn": 9,
    "dest_qp_num": 10,
    "ack_timeout": 11,
    "retry_cnt": 12,
    "rnr_retry": 13,
    "ah_attr": 14,
    "atomic_mode": 15,
    "max_rd_atomic": 16,
    "max_dest_rd_atomic": 17,
    "cc_group": 18,
}
