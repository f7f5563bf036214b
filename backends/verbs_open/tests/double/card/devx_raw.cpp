// The firmware commands for Ethernet: transport domains, TISs, TIRs, SQs and RQs. An SQ or RQ is a raw QueuePair.
#include "ethernet.hpp"
#include "firmware.hpp"

namespace card::devx_raw {

constexpr uint16_t ALLOC_TRANSPORT_DOMAIN = 0x816, CREATE_TIR = 0x900, CREATE_SQ = 0x904, CREATE_RQ = 0x908;
constexpr uint16_t CREATE_TIS = 0x912;
constexpr uint32_t CTX = 0x100, WQ = CTX + 0x180, COMMAND_BYTES = 272;

constexpr Field TRANSPORT_DOMAIN{CTX + 0x128, 24}, DISP_TYPE{CTX + 0x20, 4}, INLINE_RQN{CTX + 0xe8, 24};
constexpr Field PACKET_MERGE_MASK{CTX + 0x94, 4}, SELF_LB_BLOCK{CTX + 0x126, 2};
constexpr Field FROM_STATE{0x40, 4}, MODIFY_BITMASK{0x80, 64};
constexpr Field STATE{CTX + 0x08, 4}, HAIRPIN{CTX + 0x0e, 1}, TS_FORMAT{CTX + 0x1a, 2}, USER_INDEX{CTX + 0x28, 24};
constexpr Field CQN{CTX + 0x48, 24};
constexpr Field SQ_FLUSH_IN_ERROR{CTX + 0x03, 1}, TIS_LST_SZ{CTX + 0x100, 16}, TIS_NUM_0{CTX + 0x168, 24};
constexpr Field SCATTER_FCS{CTX + 0x02, 1}, VSD{CTX + 0x03, 1}, MEM_RQ_TYPE{CTX + 0x04, 4};
constexpr Field RQ_FLUSH_IN_ERROR{CTX + 0x0d, 1};
constexpr Field WQ_TYPE{WQ, 4}, WQ_SIGNATURE{WQ + 0x04, 1}, PAGE_OFFSET{WQ + 0x2b, 5}, PD{WQ + 0x48, 24};
constexpr Field UAR_PAGE{WQ + 0x68, 24}, DBR_ADDR{WQ + 0x80, 64}, LOG_WQ_STRIDE{WQ + 0x10c, 4};
constexpr Field LOG_WQ_SZ{WQ + 0x11b, 5}, DBR_UMEM_ID{WQ + 0x140, 32}, WQ_UMEM_ID{WQ + 0x160, 32};
constexpr Field WQ_UMEM_OFFSET{WQ + 0x180, 64};

enum QueueState { RST, RDY, ERR = 3 };
enum Stamps { FREE_RUNNING, DEFAULT, REAL_TIME };
constexpr uint32_t CYCLIC = 1;

static void alloc_domain(Mailbox& box) {
    check(box.context.ethernet, BAD_OPCODE, "the card has no Ethernet port");
    box.object.number = the().next_handle++;
}

static void create_tis(Mailbox& box) {
    box.use(ALLOC_TRANSPORT_DOMAIN, box[TRANSPORT_DOMAIN]);
    box.line("transport_domain", box[TRANSPORT_DOMAIN]);
    box.object.number = the().next_handle++;
}

static void create_tir(Mailbox& box) {
    check(!box[DISP_TYPE] && !box[PACKET_MERGE_MASK] && !box[SELF_LB_BLOCK], BAD_PARAMETER, "no RSS, LRO or loopback");
    create_tis(box);
    box.object.queue = box.use(CREATE_RQ, box[INLINE_RQN]).queue;
}

// Linux sets both of the bits that say that a umem is named.
static void create_queue(Mailbox& box, QueuePair qp, uint8_t* QueuePair::*ring) {
    qp.context = &box.context, qp.raw = true, qp.user_index = box[USER_INDEX], qp.domain = box[PD];
    box.line("send_blocks", qp.send_blocks)("receives", qp.receive_count)("uar", qp.page)("raw", 1)("scatter_to_cqe", 0);
    bool has_real_time = knob("REAL_TIME") == "1";
    check(box[STATE] == RST && !box[HAIRPIN], BAD_PARAMETER, "a queue starts in RST, and is no hairpin");
    check(box[WQ_TYPE] == CYCLIC && 1u << box[LOG_WQ_SZ] <= MAX_RING, BAD_PARAMETER, "a bad kind or size of ring");
    check(!box[WQ_SIGNATURE] && !box[PAGE_OFFSET], BAD_PARAMETER, "no signed entries, and no offset within a page");
    check(box[TS_FORMAT] <= (has_real_time ? REAL_TIME : DEFAULT), BAD_PARAMETER, "the card lacks that timestamp format");
    check(has(the().domains, qp.domain, box.context), BAD_RESOURCE, "no such protection domain");
    qp.send_cq = qp.receive_cq = &box.use_cq(box[CQN]);
    Place place = box.use_ring(box[WQ_UMEM_ID], box[WQ_UMEM_OFFSET], 1ull << (box[LOG_WQ_SZ] + box[LOG_WQ_STRIDE]));
    qp.*ring = place.bytes, qp.entries_on_gpu = place.on_gpu;
    qp.record = box.use_record(box[DBR_UMEM_ID], box[DBR_ADDR]);
    qp.send_cq->real_time = has_real_time && box[TS_FORMAT] != FREE_RUNNING;
    box.line("umem", box[WQ_UMEM_ID])("record_umem", box[DBR_UMEM_ID])("cqn", box[CQN]);
    QueuePair* queue = box.object.queue = &add_queue(qp);
    box.line("qpn", box.object.number = queue->number);
    box.object.release = [queue] { remove_queue(*queue); };
}

static void create_sq(Mailbox& box) {
    check(knob("NET_RAW") != "0", BAD_PARAMETER, "the context may not send raw packets");
    check(box[TIS_LST_SZ] == 1 && box[SQ_FLUSH_IN_ERROR], BAD_PARAMETER, "an SQ has one TIS, and flushes on an error");
    check(1u << box[LOG_WQ_STRIDE] == BLOCK, BAD_PARAMETER, "a bad stride");
    check(has(the().pages, box[UAR_PAGE], box.context), BAD_RESOURCE, "no such UAR");
    box.use(CREATE_TIS, box[TIS_NUM_0]);
    QueuePair qp{};
    qp.send_blocks = 1u << box[LOG_WQ_SZ], qp.page = box[UAR_PAGE];
    qp.min_inline = knob("INLINE_HEADER") == "0" ? 0 : L2_INLINE, qp.waits_on_time = knob("WAIT_ON_TIME") == "1";
    create_queue(box, qp, &QueuePair::send_ring);
}

static void create_rq(Mailbox& box) {
    check(box[VSD] && !box[SCATTER_FCS], BAD_PARAMETER, "the double neither strips tags nor keeps the FCS");
    check(!box[MEM_RQ_TYPE] && box[RQ_FLUSH_IN_ERROR], BAD_PARAMETER, "an RQ has its own ring, and flushes on an error");
    check(box[LOG_WQ_STRIDE] >= 4 && box[LOG_WQ_STRIDE] <= 9, BAD_PARAMETER, "a bad stride");
    QueuePair qp{};
    qp.receive_count = 1u << box[LOG_WQ_SZ], qp.receive_shift = box[LOG_WQ_STRIDE];
    create_queue(box, qp, &QueuePair::receive_ring);
}

static QueueState state_of(const QueuePair& qp) { return qp.state == RESET ? RST : qp.state == ERROR ? ERR : RDY; }

// Such a queue belongs to the first port.
static void modify(Mailbox& box) {
    QueuePair& qp = *box.object.queue;
    box.line("qpn", qp.number);
    check(box[FROM_STATE] == state_of(qp), BAD_RESOURCE_STATE, "the queue is in another state");
    check(box[FROM_STATE] == RST && box[STATE] == RDY && !box[MODIFY_BITMASK], BAD_PARAMETER, "only RST moves, to RDY");
    qp.cable = cable_of(box.context, qp.attributes.port_num = 1);
    enter(qp, qp.send_blocks ? RTS : RTR);
}

static void query(Mailbox& box) { box.give(STATE, state_of(*box.object.queue)); }

static Firmware commands({
    {ALLOC_TRANSPORT_DOMAIN, "ALLOC_TRANSPORT_DOMAIN", "alloc_transport_domain", Role::CREATE, ALLOC_TRANSPORT_DOMAIN, 16, 16,
     alloc_domain},
    {CREATE_TIS, "CREATE_TIS", "create_tis", Role::CREATE, CREATE_TIS, 192, 16, create_tis},
    {CREATE_TIR, "CREATE_TIR", "create_tir", Role::CREATE, CREATE_TIR, COMMAND_BYTES, 16, create_tir},
    {CREATE_SQ, "CREATE_SQ", "create_sq", Role::CREATE, CREATE_SQ, COMMAND_BYTES, 16, create_sq},
    {0x905, "MODIFY_SQ", "modify_sq", Role::MODIFY, CREATE_SQ, COMMAND_BYTES, 16, modify},
    {0x907, "QUERY_SQ", "query_sq", Role::QUERY, CREATE_SQ, 16, COMMAND_BYTES, query},
    {CREATE_RQ, "CREATE_RQ", "create_rq", Role::CREATE, CREATE_RQ, COMMAND_BYTES, 16, create_rq},
    {0x909, "MODIFY_RQ", "modify_rq", Role::MODIFY, CREATE_RQ, COMMAND_BYTES, 16, modify},
});

}  // namespace card::devx_raw
