/* The part of libibverbs' and libmlx5's public ABI that we use, so that installing needs no RDMA header.
 * tests/test_verbs_abi.py checks it against rdma-core's verbs.h and mlx5dv.h. Fields that we never touch
 * are named unused_*. A struct marked "prefix" is the library's to allocate, and goes on past its last field.
 * cffi parses this file too: keep it plain C. */
#ifndef GPUNETIO_VERBS_ABI_H
#define GPUNETIO_VERBS_ABI_H

#include <stddef.h>
#include <stdint.h>

enum { IBV_TRANSPORT_IB = 0, IBV_PORT_ACTIVE = 4, IBV_ATOMIC_NONE = 0, IBV_QPT_RC = 2, IBV_QPF_GRH_REQUIRED = 1 };
enum { IBV_LINK_LAYER_ETHERNET = 2, IBV_GID_TYPE_ROCE_V2 = 2 };
enum { IBV_QPS_INIT = 1, IBV_QPS_RTR = 2, IBV_QPS_RTS = 3, IBV_QPS_ERR = 6 };
enum { IBV_ACCESS_RELAXED_ORDERING = 0x100000 };
enum { IBV_ACCESS_LOCAL_WRITE = 1, IBV_ACCESS_REMOTE_WRITE = 2, IBV_ACCESS_REMOTE_READ = 4, IBV_ACCESS_REMOTE_ATOMIC = 8 };
enum {
    IBV_QP_STATE = 0x1,
    IBV_QP_ACCESS_FLAGS = 0x8,
    IBV_QP_PKEY_INDEX = 0x10,
    IBV_QP_PORT = 0x20,
    IBV_QP_AV = 0x80,
    IBV_QP_PATH_MTU = 0x100,
    IBV_QP_TIMEOUT = 0x200,
    IBV_QP_RETRY_CNT = 0x400,
    IBV_QP_RNR_RETRY = 0x800,
    IBV_QP_RQ_PSN = 0x1000,
    IBV_QP_MAX_QP_RD_ATOMIC = 0x2000,
    IBV_QP_MIN_RNR_TIMER = 0x8000,
    IBV_QP_SQ_PSN = 0x10000,
    IBV_QP_MAX_DEST_RD_ATOMIC = 0x20000,
    IBV_QP_DEST_QPN = 0x100000
};
enum {
    IBV_WR_RDMA_WRITE = 0,
    IBV_WR_RDMA_WRITE_WITH_IMM = 1,
    IBV_WR_SEND = 2,
    IBV_WR_RDMA_READ = 4,
    IBV_WR_ATOMIC_CMP_AND_SWP = 5,
    IBV_WR_ATOMIC_FETCH_AND_ADD = 6,
    IBV_SEND_SIGNALED = 2
};
enum {
    IBV_WC_SUCCESS = 0,
    IBV_WC_LOC_LEN_ERR = 1,
    IBV_WC_LOC_QP_OP_ERR = 2,
    IBV_WC_LOC_PROT_ERR = 4,
    IBV_WC_WR_FLUSH_ERR = 5,
    IBV_WC_BAD_RESP_ERR = 7,
    IBV_WC_LOC_ACCESS_ERR = 8,
    IBV_WC_REM_INV_REQ_ERR = 9,
    IBV_WC_REM_ACCESS_ERR = 10,
    IBV_WC_REM_OP_ERR = 11,
    IBV_WC_RETRY_EXC_ERR = 12,
    IBV_WC_RNR_RETRY_EXC_ERR = 13,
    IBV_WC_REM_ABORT_ERR = 16
};
enum { IBV_EVENT_QP_FATAL = 1, IBV_EVENT_QP_REQ_ERR = 2, IBV_EVENT_QP_ACCESS_ERR = 3, IBV_EVENT_DEVICE_FATAL = 8 };
enum { IBV_CQ_INIT_ATTR_MASK_FLAGS = 1, IBV_CQ_INIT_ATTR_MASK_PD = 2, IBV_CREATE_CQ_ATTR_IGNORE_OVERRUN = 2 };
enum { IBV_PARENT_DOMAIN_INIT_ATTR_ALLOCATORS = 1, IBV_QP_INIT_ATTR_PD = 1, IBV_QP_INIT_ATTR_SEND_OPS_FLAGS = 0x40 };
enum {
    IBV_QP_EX_WITH_RDMA_WRITE = 0x1,
    IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM = 0x2,
    IBV_QP_EX_WITH_SEND = 0x4,
    IBV_QP_EX_WITH_RDMA_READ = 0x10,
    IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP = 0x20,
    IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD = 0x40
};
enum { MLX5DV_OBJ_QP = 1, MLX5DV_OBJ_CQ = 2, MLX5DV_CQ_INIT_ATTR_MASK_CQE_SIZE = 4 };
enum { MLX5DV_QP_INIT_ATTR_MASK_QP_CREATE_FLAGS = 1, MLX5DV_QP_CREATE_DISABLE_SCATTER_TO_CQE = 8 };
enum { MLX5DV_RES_TYPE_QP = 0x100000001, MLX5DV_RES_TYPE_DBR = 0x100000003, MLX5DV_RES_TYPE_CQ = 0x100000005 };
enum { IBV_QPT_RAW_PACKET = 8, IBV_FLOW_ATTR_NORMAL = 0, IBV_COUNTER_PACKETS = 0, IBV_VALUES_MASK_RAW_CLOCK = 1 };
enum { IBV_WC_EX_WITH_COMPLETION_TIMESTAMP = 0x80, IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK = 0x800 };
enum { MLX5DV_CONTEXT_FLAGS_DEVX = 1, MLX5DV_CONTEXT_FLAGS_REAL_TIME_TS = 0x80 };
enum {
    IBV_FLOW_SPEC_ETH = 0x20,
    IBV_FLOW_SPEC_IPV4 = 0x30,
    IBV_FLOW_SPEC_IPV6 = 0x31,
    IBV_FLOW_SPEC_UDP = 0x41,
    IBV_FLOW_SPEC_ACTION_COUNT = 0x1003
};

struct ibv_context;
struct ibv_counters;
struct ibv_flow;
struct ibv_pd;
struct ibv_td;

struct ibv_device { /* prefix */
    void* unused_1[2];
    int node_type;
    int transport_type;
    char name[64];
};

struct ibv_device_attr {
    char fw_ver[64];
    uint64_t unused_1[4];
    uint32_t vendor_id;
    uint32_t vendor_part_id;
    int unused_2[2];
    int max_qp_wr;
    int unused_3[4];
    int max_cqe;
    int unused_4[2];
    int max_qp_rd_atom;
    int unused_5[2];
    int max_qp_init_rd_atom;
    int unused_6;
    int atomic_cap;
    uint8_t unused_7[59];
    uint8_t phys_port_cnt;
};

struct ibv_port_attr {
    int state;
    int max_mtu;
    int active_mtu;
    int gid_tbl_len;
    uint32_t unused_1;
    uint32_t max_msg_sz;
    uint32_t unused_2[2];
    uint16_t pkey_tbl_len;
    uint16_t lid;
    uint8_t unused_3[10];
    uint8_t link_layer;
    uint8_t flags;
    uint8_t unused_4[8];
};

union ibv_gid {
    uint8_t raw[16];
    uint64_t unused_1[2];
};

struct ibv_gid_entry {
    union ibv_gid gid;
    uint32_t gid_index;
    uint32_t port_num;
    uint32_t gid_type;
    uint32_t ndev_ifindex;
};

struct ibv_mr {
    void* unused_1[4];
    uint32_t handle;
    uint32_t lkey;
    uint32_t rkey;
};

struct ibv_cq { /* prefix */
    struct ibv_context* context;
};

struct ibv_qp { /* prefix */
    struct ibv_context* context;
    void* unused_1[5];
    uint32_t handle;
    uint32_t qp_num;
};

struct ibv_sge {
    uint64_t addr;
    uint32_t length;
    uint32_t lkey;
};

struct ibv_send_wr {
    uint64_t wr_id;
    struct ibv_send_wr* next;
    struct ibv_sge* sg_list;
    int num_sge;
    int opcode;
    unsigned send_flags;
    uint32_t imm_data;
    union {
        struct {
            uint64_t remote_addr;
            uint32_t rkey;
        } rdma;
        struct {
            uint64_t remote_addr;
            uint64_t compare_add;
            uint64_t swap;
            uint32_t rkey;
        } atomic;
    } wr;
    uint64_t unused_1[7];
};

struct ibv_recv_wr {
    uint64_t wr_id;
    struct ibv_recv_wr* next;
    struct ibv_sge* sg_list;
    int num_sge;
};

struct ibv_wc {
    uint64_t wr_id;
    int status;
    int opcode;
    uint32_t vendor_err;
    uint32_t byte_len;
    uint32_t imm_data;
    uint32_t unused_1[5];
};

/* The data path is inline in verbs.h, and calls through this table. */
struct ibv_context_ops {
    void* unused_1[11];
    int (*poll_cq)(struct ibv_cq*, int, struct ibv_wc*);
    void* unused_2[13];
    int (*post_send)(struct ibv_qp*, struct ibv_send_wr*, struct ibv_send_wr**);
    int (*post_recv)(struct ibv_qp*, struct ibv_recv_wr*, struct ibv_recv_wr**);
    void* unused_3[5];
};

struct ibv_context { /* prefix */
    struct ibv_device* device;
    struct ibv_context_ops ops;
    int cmd_fd;
    int async_fd;
};

struct ibv_td_init_attr {
    uint32_t comp_mask;
};

struct ibv_parent_domain_init_attr {
    struct ibv_pd* pd;
    struct ibv_td* td;
    uint32_t comp_mask;
    void* (*alloc)(struct ibv_pd*, void*, size_t, size_t, uint64_t);
    void (*free)(struct ibv_pd*, void*, void*, uint64_t);
    void* pd_context;
};

/* A rule is this, and then its specs with no gaps. Their fields are big-endian, and their sizes must be exact. */
struct ibv_flow_attr {
    uint32_t comp_mask;
    int type;
    uint16_t size;
    uint16_t priority;
    uint8_t num_of_specs;
    uint8_t port;
    uint32_t flags;
};

struct ibv_flow_eth_filter {
    uint8_t dst_mac[6];
    uint8_t src_mac[6];
    uint16_t ether_type;
    uint16_t vlan_tag;
};

struct ibv_flow_spec_eth {
    int type;
    uint16_t size;
    struct ibv_flow_eth_filter val, mask;
};

struct ibv_flow_ipv4_filter {
    uint32_t src_ip;
    uint32_t dst_ip;
};

struct ibv_flow_spec_ipv4 {
    int type;
    uint16_t size;
    struct ibv_flow_ipv4_filter val, mask;
};

struct ibv_flow_ipv6_filter {
    uint8_t src_ip[16];
    uint8_t dst_ip[16];
    uint32_t unused_1[2];
};

struct ibv_flow_spec_ipv6 {
    int type;
    uint16_t size;
    struct ibv_flow_ipv6_filter val, mask;
};

struct ibv_flow_tcp_udp_filter {
    uint16_t dst_port;
    uint16_t src_port;
};

struct ibv_flow_spec_tcp_udp {
    int type;
    uint16_t size;
    struct ibv_flow_tcp_udp_filter val, mask;
};

struct ibv_flow_spec_counter_action {
    int type;
    uint16_t size;
    struct ibv_counters* counters;
};

struct ibv_counters_init_attr {
    uint32_t comp_mask;
};

struct ibv_counter_attach_attr {
    int counter_desc;
    uint32_t index;
    uint32_t comp_mask;
};

struct ibv_values_ex {
    uint32_t comp_mask;
    struct {
        long tv_sec;
        long tv_nsec; /* libmlx5 puts the whole count of cycles here */
    } raw_clock;
};

/* Later verbs are inline too. Their table ends with the context, and grows at its start: `sz` is how
 * many bytes of it this library has. */
struct verbs_context { /* prefix */
    void* unused_1[3];
    int (*read_counters)(struct ibv_counters*, uint64_t*, uint32_t, uint32_t);
    int (*attach_counters_point_flow)(struct ibv_counters*, struct ibv_counter_attach_attr*, struct ibv_flow*);
    struct ibv_counters* (*create_counters)(struct ibv_context*, struct ibv_counters_init_attr*);
    int (*destroy_counters)(struct ibv_counters*);
    void* unused_2[7];
    struct ibv_pd* (*alloc_parent_domain)(struct ibv_context*, struct ibv_parent_domain_init_attr*);
    int (*dealloc_td)(struct ibv_td*);
    struct ibv_td* (*alloc_td)(struct ibv_context*, struct ibv_td_init_attr*);
    void* unused_3[7];
    int (*query_rt_values)(struct ibv_context*, struct ibv_values_ex*);
    void* unused_4[3];
    int (*ibv_destroy_flow)(struct ibv_flow*);
    void* unused_5;
    struct ibv_flow* (*ibv_create_flow)(struct ibv_qp*, struct ibv_flow_attr*);
    void* unused_6[8];
    size_t sz;
    struct ibv_context context;
};

struct ibv_qp_cap {
    uint32_t max_send_wr;
    uint32_t max_recv_wr;
    uint32_t max_send_sge;
    uint32_t max_recv_sge;
    uint32_t max_inline_data;
};

struct ibv_qp_init_attr {
    void* qp_context;
    struct ibv_cq* send_cq;
    struct ibv_cq* recv_cq;
    void* srq;
    struct ibv_qp_cap cap;
    int qp_type;
    int sq_sig_all;
};

struct ibv_qp_init_attr_ex {
    void* qp_context;
    struct ibv_cq* send_cq;
    struct ibv_cq* recv_cq;
    void* srq;
    struct ibv_qp_cap cap;
    int qp_type;
    int sq_sig_all;
    uint32_t comp_mask;
    struct ibv_pd* pd;
    uint64_t unused_1[7];
    uint64_t send_ops_flags;
};

struct ibv_cq_init_attr_ex {
    uint32_t cqe;
    void* unused_1[3];
    uint64_t wc_flags;
    uint32_t comp_mask;
    uint32_t flags;
    struct ibv_pd* parent_domain;
};

struct ibv_global_route {
    union ibv_gid dgid;
    uint32_t flow_label;
    uint8_t sgid_index;
    uint8_t hop_limit;
    uint8_t traffic_class;
};

struct ibv_ah_attr {
    struct ibv_global_route grh;
    uint16_t dlid;
    uint8_t sl;
    uint8_t src_path_bits;
    uint8_t static_rate;
    uint8_t is_global;
    uint8_t port_num;
};

struct ibv_qp_attr {
    int qp_state;
    int cur_qp_state;
    int path_mtu;
    uint32_t unused_1[2];
    uint32_t rq_psn;
    uint32_t sq_psn;
    uint32_t dest_qp_num;
    unsigned qp_access_flags;
    struct ibv_qp_cap cap;
    struct ibv_ah_attr ah_attr;
    struct ibv_ah_attr alt_ah_attr;
    uint16_t pkey_index;
    uint8_t unused_2[4];
    uint8_t max_rd_atomic;
    uint8_t max_dest_rd_atomic;
    uint8_t min_rnr_timer;
    uint8_t port_num;
    uint8_t timeout;
    uint8_t retry_cnt;
    uint8_t rnr_retry;
    uint8_t unused_3[2];
    uint32_t rate_limit;
};

struct ibv_ece {
    uint32_t vendor_id;
    uint32_t options;
    uint32_t comp_mask;
};

struct ibv_async_event {
    union {
        struct ibv_qp* qp;
    } element;
    int event_type;
};

struct mlx5dv_context_attr {
    uint32_t flags;
    uint64_t comp_mask;
};

struct mlx5dv_context {
    uint8_t version;
    uint64_t flags;
    uint64_t comp_mask;
    uint64_t unused_1[32];
};

struct mlx5dv_clock_info {
    uint64_t nsec;
    uint64_t last_cycles;
    uint64_t frac;
    uint32_t mult;
    uint32_t shift;
    uint64_t mask;
};

enum { MLX5DV_FLOW_ACTION_DEST_IBV_QP = 0, MLX5DV_FLOW_ACTION_COUNTERS_DEVX = 6 };

struct mlx5dv_flow_match_parameters {
    size_t match_sz;
    uint64_t match_buf[];
};

struct mlx5dv_flow_matcher_attr {
    int type;
    uint32_t flags;
    uint16_t priority;
    uint8_t match_criteria_enable;
    struct mlx5dv_flow_match_parameters* match_mask;
    uint64_t comp_mask;
    uint64_t unused_1[2];
};

/* As the symbol mlx5dv_create_flow takes it. Later headers lengthen it, and call another symbol. */
struct mlx5dv_flow_action_attr {
    int type;
    union {
        struct ibv_qp* qp;
        void* obj;
    };
};

struct mlx5dv_cq_init_attr {
    uint64_t comp_mask;
    uint32_t unused_1[2];
    uint16_t cqe_size;
};

struct mlx5dv_qp_init_attr {
    uint64_t comp_mask;
    uint32_t create_flags;
    uint64_t unused_1[3];
};

struct mlx5dv_qp {
    uint32_t* dbrec;
    struct {
        void* buf;
        uint32_t wqe_cnt;
        uint32_t stride;
    } sq, rq;
    struct {
        void* reg;
        uint32_t size;
    } bf;
    uint64_t comp_mask;
    uint64_t unused_1[4];
};

struct mlx5dv_cq {
    void* buf;
    uint32_t* dbrec;
    uint32_t cqe_cnt;
    uint32_t cqe_size;
    uint64_t unused_1[2];
    uint64_t comp_mask;
};

struct mlx5dv_obj {
    struct {
        struct ibv_qp* in;
        struct mlx5dv_qp* out;
    } qp;
    struct {
        struct ibv_cq* in;
        struct mlx5dv_cq* out;
    } cq;
    void* unused_1[12];
};

#endif
