// Flow rules, as mlx5_ib's fs.c turns them into entries of the card's tables, and the card's search of those.
#include <netinet/in.h>
#include <rdma/mlx5-abi.h>

#include "commands.hpp"
#include "ethernet.hpp"

namespace card {

namespace {

enum FlowType : uint32_t { NORMAL, ALL_DEFAULT, MULTICAST_DEFAULT, SNIFFER };  // enum ibv_flow_attr_type
enum Spec : uint32_t { ETH = 0x20, IPV4 = 0x30, IPV6, UDP = 0x41, DROP = 0x1001, COUNT = 0x1003 };
constexpr uint32_t DONT_TRAP = 1 << 1, LAST_PRIORITY = 15;
constexpr int SNIFFER_TABLE = -1, MULTICAST_TABLE = 32, LEFTOVERS_TABLE = 33;

uint16_t big16(const uint8_t* at) { return at[0] << 8 | at[1]; }

// What the card's parser is believed to find: up to two tags, the protocol after IPv6's extension headers, and ports
// in a whole datagram or its first fragment.
Headers parse_headers(const Bytes& frame) {
    Headers found{};
    const uint8_t* bytes = frame.data();
    auto has = [&](size_t end) { return end <= frame.size(); };
    memcpy(found.macs, bytes, 12);
    size_t at = 12;
    for (int tags = 0; tags < 2 && has(at + 6); tags++, at += VLAN_TAG) {
        uint16_t type = big16(bytes + at);
        if (type != 0x8100 && type != 0x88a8) break;
        if (tags) continue;
        found.customer_tag = type == 0x8100, found.service_tag = type == 0x88a8;
        memcpy(found.first_tag, bytes + at + 2, 2);
    }
    memcpy(found.ethertype, bytes + at, 2);
    const uint8_t* ip = bytes + (at += 2);
    bool later_fragment = false;
    if (big16(found.ethertype) == 0x0800 && has(at + 20) && ip[0] >> 4 == 4 && (ip[0] & 15) >= 5) {
        found.ip_version = 4, found.traffic_class = ip[1], found.protocol = ip[9];
        memcpy(found.source + 12, ip + 12, 4), memcpy(found.destination + 12, ip + 16, 4);
        later_fragment = big16(ip + 6) & 0x1fff;
        at += (ip[0] & 15) * 4;
    } else if (big16(found.ethertype) == 0x86dd && has(at + 40) && ip[0] >> 4 == 6) {
        found.ip_version = 6, found.traffic_class = big16(ip) >> 4, found.protocol = ip[6];
        put32(found.flow_label, big32(ip) & 0xfffff);
        memcpy(found.source, ip + 8, 16), memcpy(found.destination, ip + 24, 16);
        for (at += 40; has(at + 8) && !later_fragment;) {
            uint8_t kind = found.protocol, length = bytes[at + 1];
            bool has_options = kind == IPPROTO_HOPOPTS || kind == IPPROTO_ROUTING || kind == IPPROTO_DSTOPTS;
            if (!has_options && kind != IPPROTO_FRAGMENT && kind != IPPROTO_AH) break;
            later_fragment = kind == IPPROTO_FRAGMENT && big16(bytes + at + 2) >> 3;
            found.protocol = bytes[at];
            at += has_options ? 8 + length * 8 : kind == IPPROTO_AH ? 8 + length * 4 : 8;
        }
    }
    if (found.protocol == IPPROTO_UDP && !later_fragment && has(at + 8))
        memcpy(found.source_port, bytes + at, 2), memcpy(found.destination_port, bytes + at + 2, 2);
    return found;
}

bool same_entry(const Flow& one, const Flow& other) {
    return !memcmp(&one.value, &other.value, sizeof(Headers)) && !memcmp(&one.mask, &other.mask, sizeof(Headers));
}

void match_protocol(Flow& flow, uint8_t value, uint8_t mask) {
    if (!mask) return;
    bool agrees = !flow.mask.protocol || (flow.mask.protocol == mask && flow.value.protocol == value);
    require(agrees, EINVAL, "two specifications name different protocols");
    flow.value.protocol = value, flow.mask.protocol = mask;
}

template <class Layout>
Layout take_action(Call& call, const ib_uverbs_flow_spec_hdr& header) {
    require(header.size == sizeof(Layout) && header.size <= call.in_bytes, EINVAL, "a specification has a wrong size");
    return call.take<Layout>();
}

// A value and a mask of one length. Older layouts are shorter, as is IBV_FLOW_SPEC_IPV4's.
template <class Layout>
Layout take_filter(Call& call, const ib_uverbs_flow_spec_hdr& header) {
    bool fits = header.size > sizeof header && header.size <= std::min(sizeof(Layout), call.in_bytes);
    require(fits && header.size % 8 == 0, EINVAL, "a specification has a wrong size");
    Layout spec{};
    size_t half = (header.size - sizeof header) / 2;
    memcpy(&spec.val, call.in + sizeof header, half), memcpy(&spec.mask, call.in + sizeof header + half, half);
    call.in += header.size, call.in_bytes -= header.size;
    return spec;
}

// Adds the next specification to the flow. Says whether it would confine the flow to multicast, if it came first.
bool add_spec(Call& call, Flow& flow) {
    auto header = Call(call).take<ib_uverbs_flow_spec_hdr>();
    auto both = [&](const auto& spec, auto copy) { copy(flow.value, spec.val), copy(flow.mask, spec.mask); };
    switch (header.type) {
        case ETH: {
            auto spec = take_filter<ib_uverbs_flow_spec_eth>(call, header);
            both(spec, [&](Headers& to, auto& from) {
                memcpy(to.macs, &from, 12), memcpy(to.ethertype, &from.ether_type, 2);
                if (spec.mask.vlan_tag) to.customer_tag = 1, memcpy(to.first_tag, &from.vlan_tag, 2);
            });
            return spec.val.dst_mac[0] & spec.mask.dst_mac[0] & 1;
        }
        case IPV4: {
            auto spec = take_filter<ib_uverbs_flow_spec_ipv4>(call, header);
            require(!spec.mask.ttl && !spec.mask.flags, EOPNOTSUPP, "the card cannot match that field");
            both(spec, [](Headers& to, auto& from) {
                memcpy(to.source + 12, &from.src_ip, 4), memcpy(to.destination + 12, &from.dst_ip, 4);
                to.traffic_class = from.tos;
            });
            flow.value.ip_version = 4, flow.mask.ip_version = 15;
            match_protocol(flow, spec.val.proto, spec.mask.proto);
            return IN_MULTICAST(be32toh(spec.val.dst_ip));
        }
        case IPV6: {
            auto spec = take_filter<ib_uverbs_flow_spec_ipv6>(call, header);
            require(!spec.mask.hop_limit, EOPNOTSUPP, "the card cannot match that field");
            require(be32toh(spec.val.flow_label | spec.mask.flow_label) < 1 << 20, EINVAL, "a bad flow label");
            both(spec, [](Headers& to, auto& from) {
                memcpy(to.source, from.src_ip, 16), memcpy(to.destination, from.dst_ip, 16);
                memcpy(to.flow_label, &from.flow_label, 4), to.traffic_class = from.traffic_class;
            });
            flow.value.ip_version = 6, flow.mask.ip_version = 15;
            match_protocol(flow, spec.val.next_hdr, spec.mask.next_hdr);
            return false;
        }
        case UDP:
            both(take_filter<ib_uverbs_flow_spec_tcp_udp>(call, header), [](Headers& to, auto& from) {
                memcpy(to.source_port, &from.src_port, 2), memcpy(to.destination_port, &from.dst_port, 2);
            });
            match_protocol(flow, IPPROTO_UDP, 0xff);
            return false;
        case DROP:
            take_action<ib_uverbs_flow_spec_action_drop>(call, header);
            flow.drops = true;
            return false;
        case COUNT:
            require(!flow.counters, EINVAL, "a flow may have one set of counters");
            flow.counters =
                &find(the().counters, take_action<ib_uverbs_flow_spec_action_count>(call, header).handle, call.context);
            return false;
        default: throw Refusal{EOPNOTSUPP, "the double lacks this specification"};
    }
}

void check_ethertype(const Flow& flow) {
    if (!flow.value.ip_version || !big16(flow.mask.ethertype)) return;
    bool agrees = big16(flow.value.ethertype) == (flow.value.ip_version == 4 ? 0x0800 : 0x86dd);
    require(agrees && big16(flow.mask.ethertype) == 0xffff, EINVAL, "the ethertype contradicts the IP version");
}

// The first flow to use a set of counters says what each of them counts.
void describe_counters(Call& call, Counters& counters) {
    call.take<uint64_t>();  // struct mlx5_ib_create_flow
    auto data = call.take<mlx5_ib_flow_counters_data>();
    require(is_bound(counters) == !data.ncounters, EINVAL, "counters must be described once, by their first flow");
    if (!data.ncounters) return;
    require(data.ncounters <= 2, EINVAL, "too many counters");
    counters.points.clear();
    auto* points = reinterpret_cast<const mlx5_ib_flow_counters_desc*>(data.counters_data);
    for (uint32_t i = 0; i < data.ncounters; i++) counters.points.push_back({points[i].index, points[i].description});
}

}  // namespace

bool matches(const Flow& flow, const Headers& headers) {
    auto byte = [](const Headers& of, size_t at) { return reinterpret_cast<const uint8_t*>(&of)[at]; };
    for (size_t at = 0; at < sizeof headers; at++)
        if ((byte(headers, at) & byte(flow.mask, at)) != byte(flow.value, at)) return false;
    return true;
}

// From the card's own format: the outer headers of fte_match_param, in mlx5_ifc.h.
Headers read_match(const Bytes& given) {
    Bytes match = given;
    match.resize(std::max<size_t>(match.size(), 64));
    auto take = [&](void* to, size_t at, size_t count) { memcpy(to, &match[at], count), memset(&match[at], 0, count); };
    Headers found{};
    take(found.macs + 6, 0, 6), take(found.ethertype, 6, 2), take(found.macs, 8, 6), take(found.first_tag, 14, 2);
    take(&found.protocol, 16, 1), take(&found.traffic_class, 17, 1);
    found.customer_tag = match[18] >> 7, found.service_tag = match[18] >> 6 & 1, found.ip_version = match[18] >> 1 & 15;
    match[18] &= 0x21;
    take(found.source_port, 28, 2), take(found.destination_port, 30, 2);
    take(found.source, 32, 16), take(found.destination, 48, 16);
    require(match == Bytes(match.size()), EOPNOTSUPP, "the double lacks a field of this match");
    return found;
}

bool is_bound(const Counters& counters) {
    auto uses_them = [&](auto& item) { return item.second.counters == &counters; };
    return std::any_of(the().flows.begin(), the().flows.end(), uses_them);
}

void create_flow(Call& call) {
    uint32_t queue = call.take<std::array<uint32_t, 2>>()[1];
    auto in = call.take<ib_uverbs_flow_attr>();
    call.line("qpn", queue)("type", in.type)("priority", in.priority)("port", in.port)("flags", in.flags);
    require(knob("NET_RAW") != "0", EPERM, "no CAP_NET_RAW");
    Flow flow{&call.context, &find(the().qps, queue, call.context)};
    require(flow.queue->raw && flow.queue->receive_count, EINVAL, "the queue cannot receive frames");
    require(in.priority <= LAST_PRIORITY, ENOMEM, "no table has that priority");
    require(in.type <= SNIFFER && !(in.flags & ~DONT_TRAP), EINVAL, "a bad type or flag");
    require(!in.flags || in.type == NORMAL || in.type == SNIFFER, EINVAL, "a default rule must keep what it takes");
    flow.passes_on = in.flags || in.type == SNIFFER;
    size_t before = call.in_bytes;
    bool multicast_only = false;
    for (uint32_t i = 0; i < in.num_of_specs; i++) multicast_only |= add_spec(call, flow) && !i;
    require(before - call.in_bytes == in.size, EINVAL, "the specifications do not fill the command");
    if (in.type == NORMAL) {
        flow.table = multicast_only && !flow.passes_on ? MULTICAST_TABLE : in.priority * 2 + !flow.passes_on;
    } else {  // mlx5_ib ignores the specifications of these, counters included
        flow = {flow.context, flow.queue, in.type == SNIFFER ? SNIFFER_TABLE : LEFTOVERS_TABLE, flow.passes_on};
        flow.value.macs[0] = flow.mask.macs[0] = in.type == MULTICAST_DEFAULT;
    }
    call.line("table", flow.table).hex("value", &flow.value, sizeof(Headers)).hex("match", &flow.mask, sizeof(Headers));
    check_ethertype(flow);
    require(matches(flow, flow.value), EINVAL, "a value has bits outside its mask");
    flow.cable = cable_of(call.context, in.port);
    if (flow.counters) describe_counters(call, *flow.counters);
    uint32_t handle = the().next_handle++;
    the().flows[handle] = flow;
    call.give(ib_uverbs_create_flow_resp{0, handle});
}

void destroy_flow(Call& call) {
    uint32_t handle = call.take<ib_uverbs_destroy_flow>().flow_handle;
    find(the().flows, handle, call.context);
    the().flows.erase(handle);
}

// Tables are searched in order. In each, one entry wins (here the oldest), and equal flows share an entry.
void steer(Cable& cable, const Bytes& frame, uint64_t time, bool outgoing) {
    Headers headers = parse_headers(frame);
    std::map<int, std::vector<Flow*>> tables;
    for (auto& [handle, flow] : the().flows) {
        bool listens = flow.cable.get() == &cable && flow.context->port_states[cable.port - 1] == 4;
        if (!listens || (outgoing && flow.table != SNIFFER_TABLE) || !matches(flow, headers)) continue;
        auto& entry = tables[flow.table];
        if (entry.empty() || same_entry(*entry[0], flow)) entry.push_back(&flow);
    }
    for (auto& [table, entry] : tables) {
        std::set<QueuePair*> queues;
        for (Flow* flow : entry) {
            if (flow->counters) flow->counters->packets++, flow->counters->bytes += frame.size();
            if (!flow->drops) queues.insert(flow->queue);
        }
        for (QueuePair* queue : queues) receive_frame(*queue, cable, frame, time);
        if (!entry[0]->passes_on) return;
    }
}

}  // namespace card
