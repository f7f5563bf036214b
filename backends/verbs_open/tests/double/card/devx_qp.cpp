// The firmware commands that create, connect and query an RC QP.
#include "firmware.hpp"

namespace card::devx_qp {

constexpr uint32_t QPC = 0xc0, ADS = QPC + 0xc0, COMMAND_BYTES = 272;
constexpr Field OPT_PARAM_MASK{0x80, 32}, ECE{0xa0, 32}, ECE_OUT{0x60, 32};
constexpr Field WQ_UMEM_OFFSET{0x800, 64}, WQ_UMEM_ID{0x840, 32};

constexpr Field STATE{QPC, 4}, ST{QPC + 0x08, 8}, WQ_SIGNATURE{QPC + 0x20, 1}, PD{QPC + 0x28, 24};
constexpr Field MTU{QPC + 0x40, 3}, LOG_MSG_MAX{QPC + 0x43, 5}, LOG_RQ_SIZE{QPC + 0x49, 4};
constexpr Field LOG_RQ_STRIDE{QPC + 0x4d, 3}, NO_SQ{QPC + 0x50, 1}, LOG_SQ_SIZE{QPC + 0x51, 4};
constexpr Field TS_FORMAT{QPC + 0x58, 2}, UAR_PAGE{QPC + 0x68, 24}, SEND_DBR_MODE{QPC + 0x80, 2};
constexpr Field USER_INDEX{QPC + 0x88, 24}, REMOTE_QPN{QPC + 0xa8, 24}, LOG_SRA_MAX{QPC + 0x388, 3};
constexpr Field RETRY_COUNT{QPC + 0x38d, 3}, RNR_RETRY{QPC + 0x390, 3}, NEXT_SEND_PSN{QPC + 0x3c8, 24};
constexpr Field CQN_SND{QPC + 0x3e8, 24}, LOG_RRA_MAX{QPC + 0x488, 3}, ATOMIC_MODE{QPC + 0x48c, 4};
constexpr Field RRE{QPC + 0x490, 1}, RWE{QPC + 0x491, 1}, RAE{QPC + 0x492, 1}, PAGE_OFFSET{QPC + 0x494, 6};
constexpr Field MIN_RNR_NAK{QPC + 0x4a3, 5}, NEXT_RCV_PSN{QPC + 0x4a8, 24}, CQN_RCV{QPC + 0x4e8, 24};
constexpr Field DBR_ADDR{QPC + 0x500, 64}, RQ_TYPE{QPC + 0x565, 3}, HW_SQ_WQEBB_COUNTER{QPC + 0x5a0, 16};
constexpr Field SW_SQ_WQEBB_COUNTER{QPC + 0x5b0, 16}, HW_RQ_COUNTER{QPC + 0x5c0, 32};
constexpr Field CS_REQ{QPC + 0x630, 8}, CS_RES{QPC + 0x638, 8}, DBR_UMEM_ID{QPC + 0x720, 32};

constexpr Field PKEY_INDEX{ADS + 0x10, 16}, GRH{ADS + 0x28, 1}, RLID{ADS + 0x30, 16}, ACK_TIMEOUT{ADS + 0x40, 5};
constexpr Field SRC_ADDR_INDEX{ADS + 0x48, 8}, HOP_LIMIT{ADS + 0x58, 8}, TCLASS{ADS + 0x64, 8};
constexpr Field FLOW_LABEL{ADS + 0x6c, 20}, RGID_HIGH{ADS + 0x80, 64}, RGID_LOW{ADS + 0xc0, 64};
constexpr Field DSCP{ADS + 0x10a, 6}, UDP_SPORT{ADS + 0x110, 16}, ETH_PRIO{ADS + 0x121, 3}, SL{ADS + 0x124, 4};
constexpr Field VHCA_PORT_NUM{ADS + 0x128, 8}, RMAC{ADS + 0x130, 48};

constexpr uint32_t NO_SEND_RECORD = 1;
enum ReceiveQueue { REGULAR, ZERO_SIZE = 3 };
enum Optional : uint32_t {  // enum mlx5_qp_optpar
    ALTERNATE_PATH = 1 << 0, READS = 1 << 1, ATOMICS = 1 << 2, WRITES = 1 << 3, PKEY = 1 << 4, RNR_TIMER = 1 << 6,
    MIGRATION = 1 << 10, AFFINITY = 1 << 15, PORT = 1 << 16, RIGHTS = READS | ATOMICS | WRITES
};

static uint32_t take_ece(Mailbox& box) {
    uint32_t accepted = accept_ece(box[ECE], box.line);
    box.give(ECE_OUT, accepted);
    return accepted;
}

static void create(Mailbox& box) {
    QueuePair qp{};
    qp.context = &box.context, qp.user_index = box[USER_INDEX], qp.domain = box[PD], qp.page = box[UAR_PAGE];
    qp.send_blocks = box[NO_SQ] ? 0 : 1 << box[LOG_SQ_SIZE];
    qp.receive_count = box[RQ_TYPE] == REGULAR ? 1 << box[LOG_RQ_SIZE] : 0, qp.receive_shift = box[LOG_RQ_STRIDE] + 4;
    qp.scatter_to_cqe = box[CS_RES], qp.scatter_fetches = box[CS_REQ];
    box.line("send_blocks", qp.send_blocks)("receives", qp.receive_count)("uar", qp.page)("raw", 0);
    box.line("scatter_to_cqe", qp.scatter_to_cqe || qp.scatter_fetches);
    check(box[ST] == 0, BAD_PARAMETER, "the double has only RC");
    check(box[RQ_TYPE] == REGULAR || box[RQ_TYPE] == ZERO_SIZE, BAD_PARAMETER,
          "the double has no shared receive queue");
    check(qp.receive_shift <= 9, BAD_PARAMETER, "a receive entry is too long");
    check(!box[WQ_SIGNATURE] && !box[PAGE_OFFSET], BAD_PARAMETER, "no signed entries, and no offset within a page");
    check(box[SEND_DBR_MODE] <= NO_SEND_RECORD, BAD_PARAMETER, "no such mode of the send record");
    check(box[CS_RES] <= 2 && box[CS_REQ] % 0x11 == 0 && box[CS_REQ] <= 0x22, BAD_PARAMETER,
          "a bad mode of scattering");
    uint32_t stamps = stamp_formats();
    bool has_stamps = box[TS_FORMAT] == 1 || (box[TS_FORMAT] == 0 && stamps != 1) || (box[TS_FORMAT] == 2 && stamps);
    check(has_stamps || (!box.context.ethernet && !box[TS_FORMAT]), BAD_PARAMETER, "no such timestamp format");
    check(has(the().domains, qp.domain, box.context), BAD_RESOURCE, "no such PD");
    check(has(the().pages, qp.page, box.context), BAD_RESOURCE, "no such UAR");
    if (box[SEND_DBR_MODE]) qp.own_register = unused_register(the().pages[qp.page]);
    if (qp.send_blocks) qp.send_cq = &box.use_cq(box[CQN_SND]);
    if (qp.receive_count) qp.receive_cq = &box.use_cq(box[CQN_RCV]);
    uint64_t receive_bytes = uint64_t(qp.receive_count) << qp.receive_shift;
    check(!qp.send_blocks || receive_bytes % BLOCK == 0, BAD_PARAMETER, "the send ring is misaligned");
    Place ring = box.use_ring(box[WQ_UMEM_ID], box[WQ_UMEM_OFFSET], receive_bytes + qp.send_blocks * BLOCK);
    qp.receive_ring = ring.bytes, qp.send_ring = ring.bytes + receive_bytes, qp.entries_on_gpu = ring.on_gpu;
    qp.record = box.use_record(box[DBR_UMEM_ID], box[DBR_ADDR]);
    box.line("umem", box[WQ_UMEM_ID])("record_umem", box[DBR_UMEM_ID]);
    take_ece(box);
    box.give(ECE_OUT, box[ECE] ? ece_options() : 0);  // libmlx5 asks with the version alone
    qp.created = box.in;

    QueuePair& made = add_queue(qp);
    box.line("qpn", made.number);
    box.object.number = made.number, box.object.queue = &made;
    box.object.release = [&made] { remove_queue(made); };
}

namespace {

// A move works on a copy of the QP's context, so that a refusal changes nothing.
struct Move {
    Mailbox& box;
    QueuePair& qp;
    Bytes held;
    ib_uverbs_modify_qp next;
    uint32_t optional;

    Move(Mailbox& box, State from, State to, uint32_t allowed)
        : box(box), qp(*box.object.queue), held(qp.state == RESET ? qp.created : qp.held), next(qp.attributes),
          optional(box[OPT_PARAM_MASK]) {
        box.line("qpn", qp.number)("state", to);
        check(qp.state == from, BAD_QP_STATE, "the QP is in another state");
        check(!(optional & ~allowed), BAD_PARAMETER, "the move has no such optional parameter");
        take_ece(box);
    }

    uint64_t keep(Field field) { return set(held, field, box[field]), box[field]; }
    uint64_t keep(Field field, const char* name) { return box.line(name, box[field]), keep(field); }

    void take_optional() {
        if (optional & READS) keep(RRE);
        if (optional & WRITES) keep(RWE);
        if (optional & ATOMICS) keep(RAE), keep(ATOMIC_MODE);
        if (optional & RNR_TIMER) next.min_rnr_timer = keep(MIN_RNR_NAK, "min_rnr_timer");
        if (optional & PORT) next.port_num = keep(VHCA_PORT_NUM, "port");
        if (optional & PKEY) next.pkey_index = keep(PKEY_INDEX, "pkey_index");
        read_pkey(box.context, next.port_num, next.pkey_index);
        check(get(held, ATOMIC_MODE) <= (qp.atomics ? 3 : 0), BAD_PARAMETER, "the card lacks that mode of atomics");
        next.qp_access_flags = get(held, RWE) * IB_UVERBS_ACCESS_REMOTE_WRITE |
                               get(held, RRE) * IB_UVERBS_ACCESS_REMOTE_READ |
                               (get(held, RAE) && get(held, ATOMIC_MODE)) * IB_UVERBS_ACCESS_REMOTE_ATOMIC;
        box.line("access", next.qp_access_flags);
    }

    uint8_t take_reads(Field field, const char* name) {
        box.line(name, 1 << keep(field));
        check(1u << box[field] <= MAX_READS, BAD_PARAMETER, "too many reads at once");
        return 1 << box[field];
    }

    Path take_path() {
        bool ethernet = read_port(box.context, next.port_num).ethernet;
        ib_uverbs_qp_dest& route = next.dest;
        route.port_num = next.port_num, route.is_global = keep(GRH) || ethernet, route.dlid = keep(RLID);
        route.sgid_index = keep(SRC_ADDR_INDEX), route.hop_limit = keep(HOP_LIMIT), route.flow_label = keep(FLOW_LABEL);
        route.sl = ethernet ? keep(ETH_PRIO) : keep(SL), route.traffic_class = keep(TCLASS);
        put64(route.dgid, keep(RGID_HIGH)), put64(route.dgid + 8, keep(RGID_LOW));
        Path path = resolve(box.context, next);
        if (path.gid_type == IB_UVERBS_GID_TYPE_ROCE_V2) {
            route.traffic_class = keep(DSCP) << 2;
            check(keep(UDP_SPORT, "udp_sport") >= FIRST_UDP_PORT, BAD_PARAMETER, "the UDP source port is out of range");
        }
        path.wrong_mac = ethernet && keep(RMAC) != mac_of(route.dgid);
        log_route(box.line, route);
        return path;
    }

    void finish(State to) { qp.held = held, qp.attributes = next, qp.state = to; }
};

}  // namespace

static void reset_to_init(Mailbox& box) {
    Move move(box, RESET, INIT, AFFINITY);
    move.optional = RIGHTS | PORT | PKEY;
    move.take_optional();
    move.finish(INIT);
}

static void init_to_init(Mailbox& box) {
    Move move(box, INIT, INIT, RIGHTS | PKEY | PORT | AFFINITY);
    move.take_optional();
    move.finish(INIT);
}

static void init_to_rtr(Mailbox& box) {
    Move move(box, INIT, RTR, ALTERNATE_PATH | RIGHTS | PKEY | AFFINITY);
    move.optional |= RNR_TIMER;
    move.take_optional();
    move.next.path_mtu = move.keep(MTU, "path_mtu"), move.next.dest_qp_num = move.keep(REMOTE_QPN, "dest_qpn");
    move.next.rq_psn = move.keep(NEXT_RCV_PSN, "rq_psn");
    move.next.max_dest_rd_atomic = move.take_reads(LOG_RRA_MAX, "max_dest_rd_atomic");
    check(box[MTU] <= 5 && move.keep(LOG_MSG_MAX) <= 30, BAD_PARAMETER, "a bad MTU or greatest message");
    move.qp.path = move.take_path();
    move.qp.max_message = 1 << box[LOG_MSG_MAX];
    move.finish(RTR);
}

static void rtr_to_rts(Mailbox& box) {
    Move move(box, RTR, RTS, ALTERNATE_PATH | RIGHTS | MIGRATION | RNR_TIMER);
    move.take_optional();
    move.next.sq_psn = move.keep(NEXT_SEND_PSN, "sq_psn"), move.next.timeout = move.keep(ACK_TIMEOUT, "timeout");
    move.next.retry_cnt = move.keep(RETRY_COUNT, "retry_cnt"), move.next.rnr_retry = move.keep(RNR_RETRY, "rnr_retry");
    move.next.max_rd_atomic = move.take_reads(LOG_SRA_MAX, "max_rd_atomic");
    move.finish(RTS);
}

static void rts_to_rts(Mailbox& box) {
    Move move(box, RTS, RTS, ALTERNATE_PATH | RIGHTS | MIGRATION | RNR_TIMER);
    move.take_optional();
    move.finish(RTS);
}

template <State TO>
static void stop(Mailbox& box) {
    QueuePair& qp = *box.object.queue;
    box.line("qpn", qp.number)("state", TO);
    check(TO == RESET || qp.state != RESET, BAD_QP_STATE, "the QP is in another state");
    enter(qp, TO);
}

static void query(Mailbox& box) {
    const QueuePair& qp = *box.object.queue;
    const Bytes& held = qp.state == RESET ? qp.created : qp.held;
    box.line("qpn", qp.number);
    std::copy(held.begin() + QPC / 8, held.begin() + WQ_UMEM_OFFSET.offset / 8, box.out.begin() + QPC / 8);
    box.give(STATE, qp.state);
    if (!get(held, MTU)) box.give(MTU, 1);  // NVIDIA's code queries a new QP, and needs a valid one
    box.give(NEXT_SEND_PSN, qp.attributes.sq_psn), box.give(NEXT_RCV_PSN, qp.attributes.rq_psn);
    box.give(HW_SQ_WQEBB_COUNTER, qp.completed), box.give(SW_SQ_WQEBB_COUNTER, qp.rung);
    box.give(HW_RQ_COUNTER, qp.received);
}

static Firmware commands({
    {CREATE_QP, "CREATE_QP", "create_qp", Role::CREATE, CREATE_QP, COMMAND_BYTES, 16, create},
    {0x502, "RST2INIT_QP", "modify_qp", Role::MODIFY, CREATE_QP, COMMAND_BYTES, 16, reset_to_init},
    {0x503, "INIT2RTR_QP", "modify_qp", Role::MODIFY, CREATE_QP, COMMAND_BYTES, 16, init_to_rtr},
    {0x504, "RTR2RTS_QP", "modify_qp", Role::MODIFY, CREATE_QP, COMMAND_BYTES, 16, rtr_to_rts},
    {0x505, "RTS2RTS_QP", "modify_qp", Role::MODIFY, CREATE_QP, COMMAND_BYTES, 16, rts_to_rts},
    {0x507, "2ERR_QP", "modify_qp", Role::MODIFY, CREATE_QP, 16, 16, stop<ERROR>},
    {0x50a, "2RST_QP", "modify_qp", Role::MODIFY, CREATE_QP, 16, 16, stop<RESET>},
    {0x50b, "QUERY_QP", "query_qp", Role::QUERY, CREATE_QP, 16, COMMAND_BYTES, query},
    {0x50e, "INIT2INIT_QP", "modify_qp", Role::MODIFY, CREATE_QP, COMMAND_BYTES, 16, init_to_init},
});

}  // namespace card::devx_qp

// A store to memory hides the one before, so a QP with no send record has a register of its own: this is its offset
// in the UAR. A card needs none, so no mailbox has it, and the capabilities do not offer such QPs.
extern "C" uint32_t double_own_register(uint32_t number) {
    auto turn = card::take_turn();
    return card::the().qps.at(number).own_register.value();
}
