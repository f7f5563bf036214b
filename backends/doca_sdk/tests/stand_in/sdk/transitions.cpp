// libdoca_verbs: moving a queue pair between states, with the masks that doca_verbs.h needs and allows.
#include <arpa/inet.h>
#include <dlfcn.h>

#include "card.hpp"

using namespace stand_in;

namespace {

enum State { RST, INIT, RTR, RTS, ERR };
enum AddressType { IPV4, IPV6, IB_GRH, IB_NO_GRH };

// By bit of the SDK's mask: the attribute, and its bit in the kernel's.
constexpr struct {
    const char* name;
    uint32_t kernel;
} BITS[] = {
    {"allow_remote_write", 1 << 3}, {"allow_remote_read", 1 << 3}, {"pkey_index", 1 << 4}, {"min_rnr_timer", 1 << 15},
    {"port_num", 1 << 5}, {"next_state", 1 << 0}, {"current_state", 0}, {"path_mtu", 1 << 8}, {"rq_psn", 1 << 12},
    {"sq_psn", 1 << 16}, {"dest_qp_num", 1 << 20}, {"ack_timeout", 1 << 9}, {"retry_cnt", 1 << 10},
    {"rnr_retry", 1 << 11}, {"ah_attr", 1 << 7}, {"atomic_mode", 1 << 3}, {"max_rd_atomic", 1 << 13},
    {"max_dest_rd_atomic", 1 << 17}, {"cc_group", 0},
};
constexpr int NEXT_STATE = 1 << 5, READ_DEPTHS = 3 << 16;

constexpr struct {
    State from, to;
    int needed, allowed;
} MOVES[] = {{RST, INIT, 0x8037, 0}, {INIT, RTR, 0x245a8, 0x48007}, {RTR, RTS, 0x13a20, 0x8009}};

// An SDK without these setters has no bits for them, and allows one read at a time.
bool has_read_depths() {
    void* self = dlopen("libdoca_verbs.so.2", RTLD_NOW | RTLD_NOLOAD);
    bool found = dlsym(self, "doca_verbs_qp_attr_set_max_rd_atomic");
    found = found && dlsym(self, "doca_verbs_qp_attr_set_max_dest_rd_atomic");
    dlclose(self);
    return found;
}

void check_mask(State from, State to, int mask) {
    if (to == RST || to == ERR) return expect(mask == NEXT_STATE, "that move takes only the state");
    for (auto& move : MOVES) {
        if (move.from != from || move.to != to) continue;
        int needed = has_read_depths() ? move.needed : move.needed & ~READ_DEPTHS;
        return expect((mask & ~move.allowed) == needed, "the wrong mask for that move");
    }
    expect(false, "no move between those states", BAD_STATE);
}

ib_uverbs_qp_dest route(const Object& queue, const Object& address) {
    note(address);
    ib_uverbs_qp_dest to{};
    to.port_num = queue.get("port_num");
    auto port = command<ib_uverbs_query_port_resp>(queue, IB_USER_VERBS_CMD_QUERY_PORT,
                                                   ib_uverbs_query_port{0, to.port_num});
    uint64_t type = address.get("addr_type");
    bool ethernet = port.link_layer == 2;
    expect(ethernet == (type == IPV4 || type == IPV6), "the address type is not the link's");
    to.sl = address.get("sl", 0);
    if (!ethernet) to.dlid = address.get("dlid");
    if (type == IB_NO_GRH) return to;
    uint64_t gid[] = {address.get("gid_prefix"), address.get("gid_interface")};
    memcpy(to.dgid, gid, sizeof gid);
    expect(!ethernet || (type == IPV4) == IN6_IS_ADDR_V4MAPPED(gid), "the address type is not the GID's");
    to.is_global = 1, to.sgid_index = address.get("sgid_index"), to.hop_limit = address.get("hop_limit");
    to.traffic_class = address.get("traffic_class", 0);
    return to;
}

}  // namespace

EXPORT doca_verbs_qp_modify(Handle qp, Handle attributes, int mask) {
    return call(__func__, [&] {
        Object &queue = find(qp, "qp"), &asked = find(attributes, "qp_attr");
        note("qpn", queue.get("qpn")), note("mask", mask), note(asked);
        State to = State(asked.get("next_state"));
        check_mask(State(queue.get("state")), to, mask);

        ib_uverbs_modify_qp core{};
        Object next = queue;
        for (size_t bit = 0; bit < std::size(BITS); bit++) {
            if (!(mask >> bit & 1)) continue;
            next.values[BITS[bit].name] = asked.get(BITS[bit].name);
            core.attr_mask |= BITS[bit].kernel;
        }
        next.values["state"] = to;
        core.qp_handle = next.get("qpn"), core.qp_state = to == ERR ? 6 : to;
        core.qp_access_flags = (next.get("allow_remote_write", 0) ? IB_UVERBS_ACCESS_REMOTE_WRITE : 0) |
                               (next.get("allow_remote_read", 0) ? IB_UVERBS_ACCESS_REMOTE_READ : 0) |
                               (next.get("atomic_mode", 0) ? IB_UVERBS_ACCESS_REMOTE_ATOMIC : 0);
        core.pkey_index = next.get("pkey_index", 0), core.port_num = next.get("port_num", 0);
        core.min_rnr_timer = next.get("min_rnr_timer", 0);
        if (to == RTR) {
            core.attr_mask |= 1 << 17, core.max_dest_rd_atomic = next.get("max_dest_rd_atomic", 1);
            core.path_mtu = next.get("path_mtu") + 1, core.rq_psn = next.get("rq_psn");
            core.dest_qp_num = next.get("dest_qp_num");
            core.dest = route(next, find(next.pointer("ah_attr"), "ah_attr"));
            if (next.has("cc_group")) next.uses.push_back(find(next.pointer("cc_group"), "cc_group").handle);
        } else if (to == RTS) {
            core.attr_mask |= 1 << 13, core.max_rd_atomic = next.get("max_rd_atomic", 1);
            core.sq_psn = next.get("sq_psn"), core.timeout = next.get("ack_timeout");
            core.retry_cnt = next.get("retry_cnt"), core.rnr_retry = next.get("rnr_retry");
        }
        command(queue, IB_USER_VERBS_CMD_MODIFY_QP, core);
        queue = next;
    });
}

EXPORT doca_verbs_qp_query(Handle qp, Handle attributes, Handle init_attributes) {
    return call(__func__, [&] {
        Object &queue = find(qp, "qp"), &found = find(attributes, "qp_attr");
        find(init_attributes, "qp_init_attr");
        ib_uverbs_query_qp asked{0, uint32_t(queue.get("qpn"))};
        uint8_t state = command<ib_uverbs_query_qp_resp>(queue, IB_USER_VERBS_CMD_QUERY_QP, asked).qp_state;
        found.values["current_state"] = state == 6 ? uint8_t(ERR) : state;
    });
}

extern "C" int doca_verbs_qp_attr_get_current_state(Handle attributes) {
    int result = ERR;
    getter(__func__, [&] { result = find(attributes, "qp_attr").get("current_state"); });
    return result;
}
