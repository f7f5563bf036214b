// libdoca_verbs: moving a queue pair between states, with the masks that doca_verbs.h needs and allows.
#include <arpa/inet.h>
#include <dlfcn.h>

#include "firmware.hpp"

using namespace stand_in;

namespace {

enum State { RST, INIT, RTR, RTS, ERR };
enum AddressType { IPV4, IPV6, IB_GRH, IB_NO_GRH };

// The attribute of each bit of the SDK's mask.
constexpr const char* BITS[] = {
    "allow_remote_write", "allow_remote_read", "pkey_index", "min_rnr_timer", "port_num", "next_state", "current_state",
    "path_mtu", "rq_psn", "sq_psn", "dest_qp_num", "ack_timeout", "retry_cnt", "rnr_retry", "ah_attr", "atomic_mode",
    "max_rd_atomic", "max_dest_rd_atomic", "cc_group",
};
constexpr int NEXT_STATE = 1 << 5, READ_DEPTHS = 3 << 16;

constexpr struct {
    State from, to;
    int needed, allowed;
} MOVES[] = {{RST, INIT, 0x8037, 0}, {INIT, RTR, 0x245a8, 0x48007}, {RTR, RTS, 0x13a20, 0x8009}};

constexpr uint16_t RST2INIT_QP = 0x502, QUERY_QP = 0x50b;  // the other two moves follow the first
constexpr Field STATE{QPC, 4}, PM_STATE{QPC + 0x13, 2}, MTU{QPC + 0x40, 3}, LOG_MSG_MAX{QPC + 0x43, 5};
constexpr Field REMOTE_QPN{QPC + 0xa8, 24}, LOG_SRA_MAX{QPC + 0x388, 3}, RETRY_COUNT{QPC + 0x38d, 3};
constexpr Field RNR_RETRY{QPC + 0x390, 3}, NEXT_SEND_PSN{QPC + 0x3c8, 24}, LOG_RRA_MAX{QPC + 0x488, 3};
constexpr Field ATOMIC_MODE{QPC + 0x48c, 4}, RRE{QPC + 0x490, 1}, RWE{QPC + 0x491, 1}, RAE{QPC + 0x492, 1};
constexpr Field MIN_RNR_NAK{QPC + 0x4a3, 5}, NEXT_RCV_PSN{QPC + 0x4a8, 24};
constexpr unsigned PATH = QPC + 0xc0, RGID = PATH + 0x80, RMAC = PATH + 0x130;
constexpr Field PKEY_INDEX{PATH + 0x10, 16}, GRH{PATH + 0x28, 1}, RLID{PATH + 0x30, 16}, ACK_TIMEOUT{PATH + 0x40, 5};
constexpr Field SRC_ADDR_INDEX{PATH + 0x48, 8}, HOP_LIMIT{PATH + 0x58, 8}, TCLASS{PATH + 0x64, 8};
constexpr Field DSCP{PATH + 0x10a, 6}, UDP_SPORT{PATH + 0x110, 16}, ETH_PRIO{PATH + 0x121, 3}, SL{PATH + 0x124, 4};
constexpr Field VHCA_PORT_NUM{PATH + 0x128, 8};
constexpr uint64_t MIGRATED = 3, FIRMWARE_ERR = 6;
constexpr uint16_t ONE_SOURCE_PORT = 0xd0ca;  // NVIDIA's open code, too, gives a burst of QPs the same one

// An SDK without these setters has no bits for them, and allows one read at a time.
bool has_read_depths() {
    void* self = dlopen("libdoca_verbs.so.2", RTLD_NOW | RTLD_NOLOAD);
    bool found = dlsym(self, "doca_verbs_qp_attr_set_max_rd_atomic");
    found = found && dlsym(self, "doca_verbs_qp_attr_set_max_dest_rd_atomic");
    dlclose(self);
    return found;
}

void check_mask(State from, State to, int mask) {
    for (auto& move : MOVES) {
        if (move.from != from || move.to != to) continue;
        int needed = has_read_depths() ? move.needed : move.needed & ~READ_DEPTHS;
        return expect((mask & ~move.allowed) == needed, "the wrong mask for that move");
    }
    expect(false, "no move between those states", BAD_STATE);
}

uint64_t log_of_reads(uint64_t count) { return count ? 63 - __builtin_clzll(count) : 0; }

bool is_ethernet(const Object& queue) {
    uint8_t port[64] = {};  // an ibv_port_attr
    void* opened = queue.pointer<IbvDomain>("ibv_pd")->context;
    if (int error = foreign<int>(IBVERBS, "ibv_query_port", opened, uint8_t(queue.get("port_num")), port))
        refuse(DRIVER, strerror(error));
    return port[46] == 2;  // link_layer
}

// Linux finds it, for an address handle.
void set_mac(Command& command, const Object& queue, const Object& address, const uint64_t* gid) {
    struct {  // ibv_ah_attr
        uint64_t gid[2];
        uint32_t flow_label;
        uint8_t sgid_index, hop_limit, unused[7], is_global, port;
    } route{{gid[0], gid[1]}, 0, uint8_t(address.get("sgid_index")), uint8_t(address.get("hop_limit")), {}, 1,
            uint8_t(queue.get("port_num"))};
    void* handle = foreign<void*>(IBVERBS, "ibv_create_ah", queue.pointer("ibv_pd"), &route);
    if (!handle) refuse(DRIVER, strerror(errno));
    uint8_t* vector[2] = {};  // a mlx5dv_ah
    describe(5, handle, vector);
    command.set_bytes(RMAC, vector[0] + 20, 6);
    foreign<int>(IBVERBS, "ibv_destroy_ah", handle);
}

void set_path(Command& command, const Object& queue, const Object& address) {
    note(address);
    uint64_t type = address.get("addr_type"), level = address.get("sl", 0);
    bool ethernet = is_ethernet(queue);
    expect(ethernet == (type == IPV4 || type == IPV6), "the address type is not the link's");
    if (!ethernet) command.set(RLID, address.get("dlid")), command.set(SL, level), command.set(GRH, type == IB_GRH);
    if (type == IB_NO_GRH) return;
    uint64_t gid[] = {address.get("gid_prefix"), address.get("gid_interface")};
    command.set_bytes(RGID, gid, sizeof gid), command.set(SRC_ADDR_INDEX, address.get("sgid_index"));
    command.set(HOP_LIMIT, address.get("hop_limit")), command.set(TCLASS, address.get("traffic_class", 0));
    if (!ethernet) return;
    expect((type == IPV4) == IN6_IS_ADDR_V4MAPPED(gid), "the address type is not the GID's");
    command.set(ETH_PRIO, level), command.set(DSCP, address.get("traffic_class", 0) >> 2);
    command.set(UDP_SPORT, address.get("udp_sport", ONE_SOURCE_PORT));
    set_mac(command, queue, address, gid);
}

}  // namespace

EXPORT doca_verbs_qp_modify(Handle qp, Handle attributes, int mask) {
    return call(__func__, [&] {
        Object &queue = find(qp, "qp"), &asked = find(attributes, "qp_attr");
        note("qpn", queue.get("qpn")), note("mask", mask), note(asked);
        State to = State(asked.get("next_state"));
        check_mask(State(queue.get("state")), to, mask);
        Object next = queue;
        for (size_t bit = 0; bit < std::size(BITS); bit++)
            if (mask >> bit & 1) next.values[BITS[bit]] = asked.get(BITS[bit]);
        next.values["state"] = to;

        Command command(RST2INIT_QP + to - INIT);
        auto pass = [&](Field field, const char* name) { command.set(field, next.get(name)); };
        pass(VHCA_PORT_NUM, "port_num"), pass(PKEY_INDEX, "pkey_index");
        if (to == INIT) {
            pass(RWE, "allow_remote_write"), pass(RRE, "allow_remote_read"), pass(ATOMIC_MODE, "atomic_mode");
            command.set(RAE, next.get("atomic_mode") != 0), command.set(PM_STATE, MIGRATED);
        } else if (to == RTR) {
            pass(REMOTE_QPN, "dest_qp_num"), pass(NEXT_RCV_PSN, "rq_psn"), pass(MIN_RNR_NAK, "min_rnr_timer");
            command.set(MTU, next.get("path_mtu") + 1), command.set(LOG_MSG_MAX, 30);
            command.set(LOG_RRA_MAX, log_of_reads(next.get("max_dest_rd_atomic", 1)));
            set_path(command, next, find(next.pointer("ah_attr"), "ah_attr"));
            if (next.has("cc_group")) next.uses.push_back(find(next.pointer("cc_group"), "cc_group").handle);
        } else {
            pass(NEXT_SEND_PSN, "sq_psn"), pass(ACK_TIMEOUT, "ack_timeout");
            pass(RETRY_COUNT, "retry_cnt"), pass(RNR_RETRY, "rnr_retry");
            command.set(LOG_SRA_MAX, log_of_reads(next.get("max_rd_atomic", 1)));
        }
        command.modify(queue);
        queue = next;
    });
}

EXPORT doca_verbs_qp_query(Handle qp, Handle attributes, Handle init_attributes) {
    return call(__func__, [&] {
        Object &queue = find(qp, "qp"), &found = find(attributes, "qp_attr");
        find(init_attributes, "qp_init_attr");
        Command command(QUERY_QP);
        command.query(queue);
        uint64_t state = command.answer(STATE);
        found.values["current_state"] = state == FIRMWARE_ERR ? uint64_t(ERR) : state;
    });
}

extern "C" int doca_verbs_qp_attr_get_current_state(Handle attributes) {
    int result = ERR;
    getter(__func__, [&] { result = find(attributes, "qp_attr").get("current_state"); });
    return result;
}
