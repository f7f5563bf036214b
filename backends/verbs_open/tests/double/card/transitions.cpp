// A queue's states, with the attributes that each move needs and allows, as Linux's verbs.c lists them.
#include <arpa/inet.h>
#include <rdma/mlx5-abi.h>

#include "commands.hpp"
#include "ethernet.hpp"

namespace card {

namespace {

enum Mask : uint32_t {  // enum ibv_qp_attr_mask
    STATE = 1 << 0, CURRENT_STATE = 1 << 1, ACCESS = 1 << 3, PKEY_INDEX = 1 << 4, PORT = 1 << 5, ROUTE = 1 << 7,
    PATH_MTU = 1 << 8, TIMEOUT = 1 << 9, RETRY_COUNT = 1 << 10, RNR_RETRY = 1 << 11, RECEIVE_PSN = 1 << 12,
    READS_OUT = 1 << 13, RNR_TIMER = 1 << 15, SEND_PSN = 1 << 16, READS_IN = 1 << 17, DESTINATION = 1 << 20
};

constexpr struct {
    State from, to;
    uint32_t needed, allowed;
} MOVES[] = {
    {RESET, INIT, PKEY_INDEX | PORT | ACCESS, 0},
    {INIT, INIT, 0, PKEY_INDEX | PORT | ACCESS},
    {INIT, RTR, ROUTE | PATH_MTU | DESTINATION | RECEIVE_PSN | READS_IN | RNR_TIMER, ACCESS | PKEY_INDEX},
    {RTR, RTS, TIMEOUT | RETRY_COUNT | RNR_RETRY | SEND_PSN | READS_OUT, CURRENT_STATE | ACCESS | RNR_TIMER},
    {RTS, RTS, 0, CURRENT_STATE | ACCESS | RNR_TIMER},
};

// A raw packet queue makes the same moves, with no attribute but its port.
bool is_legal(bool raw, State from, State to, uint32_t mask) {
    mask &= ~STATE;
    if (to == RESET || (to == ERROR && from != RESET)) return !mask;
    for (auto& move : MOVES)
        if (move.from == from && move.to == to)
            return raw ? mask == (move.needed & PORT) : (mask & ~move.allowed) == move.needed;
    return false;
}

bool is_ipv4(const Gid& gid) { return !big64(gid.data()) && big32(gid.data() + 8) == 0xffff; }

}  // namespace

Path resolve(const Context& context, const ib_uverbs_modify_qp& attributes) {
    const ib_uverbs_qp_dest& route = attributes.dest;
    require(route.port_num == attributes.port_num, EINVAL, "the route names another port");
    require(attributes.path_mtu && route.sl < 16, EINVAL, "a bad path MTU or service level");
    Port port = read_port(context, attributes.port_num);
    Path path{};
    path.source_lid = port.lid, path.destination_lid = route.dlid;
    path.mtu = attributes.path_mtu, path.port_mtu = port.active_mtu;
    path.pkey = read_pkey(context, attributes.port_num, attributes.pkey_index);
    path.global = route.is_global;
    require(path.global || !port.ethernet, EINVAL, "RoCE needs a global route");
    if (!path.global) return path;
    auto source = read_gid(context, attributes.port_num, route.sgid_index);
    require(source.has_value(), ENODATA, "the source GID is empty");
    path.gid_type = source->gid_type;
    memcpy(path.source.data(), source->gid, 16);
    memcpy(path.destination.data(), route.dgid, 16);
    require(is_ipv4(path.source) == is_ipv4(path.destination), EINVAL, "one GID is IPv4 and the other is not");
    return path;
}

void log_route(Line& line, const ib_uverbs_qp_dest& route) {
    char gid[INET6_ADDRSTRLEN];
    line.text("dgid", inet_ntop(AF_INET6, route.dgid, gid, sizeof gid));
    line("dlid", route.dlid)("is_global", route.is_global)("gid_index", route.sgid_index)("sl", route.sl);
    line("traffic_class", route.traffic_class)("hop_limit", route.hop_limit)("flow_label", route.flow_label);
}

// What address resolution would find.
uint64_t mac_of(const uint8_t* gid) { return 0x02ull << 40 | ((big64(gid) ^ big64(gid + 8)) & 0xffffffffff); }

void create_ah(Call& call) {
    auto in = call.take<ib_uverbs_create_ah>();
    find(the().domains, in.pd_handle, call.context);
    ib_uverbs_modify_qp attributes{};
    attributes.path_mtu = 1, attributes.port_num = attributes.dest.port_num = in.attr.port_num;
    attributes.dest.is_global = in.attr.is_global, attributes.dest.sgid_index = in.attr.grh.sgid_index;
    memcpy(attributes.dest.dgid, in.attr.grh.dgid, 16);
    resolve(call.context, attributes);
    uint32_t handle = the().next_handle++;
    the().handles[handle] = {&call.context};
    mlx5_ib_create_ah_resp response{sizeof response};
    uint64_t mac = htobe64(mac_of(in.attr.grh.dgid) << 16);
    memcpy(response.dmac, &mac, sizeof response.dmac);
    call.give(handle);
    call.give(response);
}

void destroy_ah(Call& call) {
    uint32_t handle = call.take<ib_uverbs_destroy_ah>().ah_handle;
    find(the().handles, handle, call.context);
    the().handles.erase(handle);
}

uint32_t ece_options() { return strtoul(knob("ECE").c_str(), nullptr, 0); }

uint32_t accept_ece(uint32_t asked, Line& line) {
    if (!asked) return 0;
    line("ece", asked)("ece_accepted", asked & ece_options());
    require(ece_options(), EINVAL, "the card has no ECE");
    return asked & ece_options();
}

void enter(QueuePair& qp, State state) {
    if (state == RESET && qp.announced != qp.rung) {
        Line line("stray_doorbell");
        line("qpn", qp.number)("index", qp.announced & 0xffff)
            .text("why", "the record never reached its index")
            .write();
    }
    qp.state = state;
    if (state == ERROR) qp.awaited = qp.resume_at = 0;
    if (state == RESET) static_cast<Progress&>(qp) = {};
}

// Linux's rdma_get_udp_sport: from the flow label, or else from a label that it makes of both QP numbers.
static uint32_t udp_source_port(uint32_t label, uint32_t ours, uint32_t theirs) {
    uint64_t product = uint64_t(ours) * theirs;
    product ^= product >> 20, product ^= product >> 40;
    if (!label) label = product & 0xfffff;
    return ((label & 0x3fff) ^ (label & 0xfc000) >> 14) | FIRST_UDP_PORT;
}

void modify_qp(Call& call) {
    auto in = call.extended ? call.take<ib_uverbs_ex_modify_qp>().base : call.take<ib_uverbs_modify_qp>();
    QueuePair& qp = find(the().qps, in.qp_handle, call.context);
    State to = in.attr_mask & STATE ? State(in.qp_state) : qp.state;
    call.line("qpn", qp.number)("state", to)("mask", in.attr_mask);

    ib_uverbs_modify_qp next = qp.attributes;
    bool in_range = true;
    auto take = [&](Mask bit, const char* name, auto field, uint32_t most) {
        if (!(in.attr_mask & bit)) return;
        call.line(name, next.*field = in.*field);
        in_range &= in.*field <= most;
    };
    using Attributes = ib_uverbs_modify_qp;
    in.sq_psn &= 0xffffff, in.rq_psn &= 0xffffff;
    take(ACCESS, "access", &Attributes::qp_access_flags, 15);
    take(PKEY_INDEX, "pkey_index", &Attributes::pkey_index, 127);
    take(PORT, "port", &Attributes::port_num, 255);
    take(PATH_MTU, "path_mtu", &Attributes::path_mtu, 5);
    take(TIMEOUT, "timeout", &Attributes::timeout, 31);
    take(RETRY_COUNT, "retry_cnt", &Attributes::retry_cnt, 7);
    take(RNR_RETRY, "rnr_retry", &Attributes::rnr_retry, 7);
    take(RNR_TIMER, "min_rnr_timer", &Attributes::min_rnr_timer, 31);
    take(RECEIVE_PSN, "rq_psn", &Attributes::rq_psn, 0xffffff);
    take(SEND_PSN, "sq_psn", &Attributes::sq_psn, 0xffffff);
    take(READS_OUT, "max_rd_atomic", &Attributes::max_rd_atomic, MAX_READS);
    take(READS_IN, "max_dest_rd_atomic", &Attributes::max_dest_rd_atomic, MAX_READS);
    take(DESTINATION, "dest_qpn", &Attributes::dest_qp_num, 0xffffff);
    if (in.attr_mask & ROUTE) log_route(call.line, next.dest = in.dest);

    require(is_legal(qp.raw, qp.state, to, in.attr_mask), EINVAL, "an illegal move, or the wrong attributes for it");
    require(in_range, EINVAL, "an attribute is out of range");
    if (in.attr_mask & (PORT | PKEY_INDEX)) read_pkey(call.context, next.port_num, next.pkey_index);
    if (qp.raw && in.attr_mask & PORT) qp.cable = cable_of(call.context, next.port_num);
    uint32_t ece = call.extended ? accept_ece(call.take<mlx5_ib_modify_qp>().ece_options, call.line) : 0;
    if (to == RTR && !qp.raw) qp.path = resolve(call.context, next);
    if (to == RTR && qp.path.gid_type == IB_UVERBS_GID_TYPE_ROCE_V2)
        call.line("udp_sport", udp_source_port(next.dest.flow_label, qp.number, next.dest_qp_num));
    qp.attributes = next;
    enter(qp, to);
    call.give(ib_uverbs_ex_modify_qp_resp{0, sizeof(ib_uverbs_ex_modify_qp_resp)});
    call.give(mlx5_ib_modify_qp_resp{sizeof(mlx5_ib_modify_qp_resp), 0, ece});
}

void query_qp(Call& call) {
    QueuePair& qp = find(the().qps, call.take<ib_uverbs_query_qp>().qp_handle, call.context);
    const ib_uverbs_modify_qp& held = qp.attributes;
    ib_uverbs_query_qp_resp out{};
    out.qp_state = out.cur_qp_state = qp.state;
    out.dest = held.dest, out.dest_qp_num = held.dest_qp_num, out.port_num = held.port_num;
    out.rq_psn = held.rq_psn, out.sq_psn = held.sq_psn, out.path_mtu = held.path_mtu;
    out.qp_access_flags = held.qp_access_flags, out.pkey_index = held.pkey_index;
    out.max_rd_atomic = held.max_rd_atomic, out.max_dest_rd_atomic = held.max_dest_rd_atomic;
    out.timeout = held.timeout, out.retry_cnt = held.retry_cnt;
    out.rnr_retry = held.rnr_retry, out.min_rnr_timer = held.min_rnr_timer;
    out.max_send_wr = qp.capacity.max_send_wr, out.max_recv_wr = qp.capacity.max_recv_wr;
    out.max_send_sge = qp.capacity.max_send_sge, out.max_recv_sge = qp.capacity.max_recv_sge;
    out.max_inline_data = qp.capacity.max_inline_data;
    call.give(out);
}

}  // namespace card
