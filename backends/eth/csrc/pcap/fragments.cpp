#include "pcap/fragments.hpp"

namespace gpunetio::eth::pcap {

namespace {

using detail::be16;

// A datagram is given up after so many further fragments, long before IPv4's 16-bit id can come round and give it
// another's bytes; after Linux's 30 s; or to keep within this much memory.
constexpr uint64_t kMostDistance = 8192, kPatienceNs = 30 * kNsPerSecond, kMostHeldBytes = 32 << 20;
constexpr uint8_t kHopByHop = 0, kRouting = 43, kFragment = 44, kOptions = 60;
constexpr uint32_t kIpv6Bytes = 40, kFragmentHeaderBytes = 8, kLongestPacket = 65535;

void set_be16(uint8_t* at, uint32_t value) { at[0] = value >> 8, at[1] = value; }

void set_ipv4_checksum(uint8_t* header, uint32_t bytes) {
    set_be16(header + 10, 0);
    uint32_t sum = 0;
    for (uint32_t at = 0; at < bytes; at += 2) sum += be16(header + at);
    sum = (sum & 0xffff) + (sum >> 16);
    set_be16(header + 10, ~(sum + (sum >> 16)));
}

}  // namespace

bool Fragments::locate(const Frame& frame, const Layers& layers, uint32_t interface, Part& part, Key& key) {
    const uint8_t* const ip = frame.data + layers.network;
    key = {layers.ip_version, 0, uint8_t(layers.vlan >> 8), uint8_t(layers.vlan)};
    memcpy(&key[4], &interface, 4);
    memcpy(&key[12], frame.data + layers.source_address(), 2 * layers.address_bytes());
    if (layers.ip_version == 4) {
        key[1] = layers.protocol, memcpy(&key[8], ip + 4, 2);
        part = {layers.headers_end, 0, 8 * (be16(ip + 6) & 0x1fff)};
    } else {
        uint32_t next = layers.network + 6, at = layers.network + kIpv6Bytes;
        for (; at + kFragmentHeaderBytes <= frame.bytes; next = at, at += 8 * (frame.data[at + 1] + 1))
            if (const uint8_t kind = frame.data[next]; kind != kHopByHop && kind != kRouting && kind != kOptions) break;
        if (at + kFragmentHeaderBytes > frame.bytes || frame.data[next] != kFragment) return false;
        memcpy(&key[8], frame.data + at + 4, 4);
        part = {at + kFragmentHeaderBytes, 0, be16(frame.data + at + 2) & 0xfff8, at, next};
    }
    part.bytes = layers.end - part.start;
    return layers.end > part.start && layers.end <= frame.wire_bytes;
}

void Fragments::add(const Frame& frame, const Layers& layers, uint32_t interface) {
    Part part;
    Key key;
    const bool is_located = locate(frame, layers, interface, part, key), is_first = layers.transport;
    const bool has_port = matches_port(filter_, frame.data, frame.bytes, layers);
    auto copy = [&] { return Copy{{frame.data, frame.data + frame.bytes}, frame.wire_bytes, frame.time}; };
    if (!is_located) {  // a kernel gets it as it does any malformed frame
        if (has_port) ready_.push_back(copy());
        return;
    }

    Place place = find(key, frame.time);
    if (conflicts(*place, frame, part, !layers.more_fragments)) {  // its id now stands for another datagram
        forget(place);
        place = find(key, frame.time);
    }
    Datagram& datagram = *place;
    if (is_first || has_port) datagram.port = has_port ? Datagram::kWanted : Datagram::kUnwanted;
    const auto [entry, is_new] = datagram.parts.try_emplace(part.offset);
    if (is_new) datagram.bytes_seen += part.bytes;
    if (!layers.more_fragments) datagram.length = part.offset + part.bytes;
    if (is_new || !reassembles_) {
        datagram.held.push_back({copy(), part});
        held_bytes_ += frame.bytes;
        if (reassembles_) entry->second = &datagram.held.back();
    }

    const bool is_whole = datagram.length && datagram.bytes_seen == datagram.length;
    if (!reassembles_ && datagram.port == Datagram::kWanted)
        for (const Held& held : datagram.held) ready_.push_back(held.frame);
    if (reassembles_ ? datagram.port == Datagram::kUnwanted || (is_whole && reassemble(datagram, frame.time))
                     : datagram.port != Datagram::kUnknown)
        release(datagram);
    if (is_whole) forget(place);
}

Fragments::Place Fragments::find(const Key& key, uint64_t time) {
    auto is_stale = [&](const Datagram& datagram) {
        return number_ - datagram.first_number > kMostDistance || int64_t(time - datagram.first_time) > int64_t(kPatienceNs);
    };
    ++number_;
    while (!datagrams_.empty() && (is_stale(datagrams_.front()) || held_bytes_ > kMostHeldBytes)) forget(datagrams_.begin());
    if (const auto found = places_.find(key); found != places_.end()) return found->second;
    return places_[key] = datagrams_.insert(datagrams_.end(), {key, number_, time});
}

// A fragment that repeats another is no conflict.
bool Fragments::conflicts(const Datagram& datagram, const Frame& frame, const Part& part, bool is_last) const {
    if (!reassembles_ || datagram.port == Datagram::kUnwanted) return !part.offset && datagram.parts.count(0);
    const uint32_t end = part.offset + part.bytes;
    if (datagram.length && (is_last ? end != datagram.length : end >= datagram.length)) return true;
    const auto after = datagram.parts.lower_bound(part.offset);
    if (after != datagram.parts.end() && after->first == part.offset) {
        const Held& twin = *after->second;
        const size_t theirs = twin.frame.data.size() - std::min<size_t>(twin.part.start, twin.frame.data.size());
        const size_t common = std::min<size_t>({part.bytes, theirs, frame.bytes - std::min(part.start, frame.bytes)});
        return twin.part.bytes != part.bytes || (is_last && std::next(after) != datagram.parts.end()) ||
               (common && memcmp(&twin.frame.data[twin.part.start], frame.data + part.start, common));
    }
    if (after != datagram.parts.end() && (is_last || after->first < end)) return true;
    if (after == datagram.parts.begin()) return false;
    const Part& before = std::prev(after)->second->part;
    return before.offset + before.bytes > part.offset;
}

// It has the first fragment's headers, less those of fragmenting. False if a snap length has cut a fragment.
bool Fragments::reassemble(const Datagram& datagram, uint64_t time) {
    const Held& first = *datagram.parts.begin()->second;
    const std::vector<uint8_t>& head = first.frame.data;
    const Layers layers = find_layers(head.data(), head.size(), first.frame.wire_bytes);
    const bool is_ipv4 = layers.ip_version == 4;
    const uint32_t headers = is_ipv4 ? first.part.start : first.part.header;
    const uint32_t stated = headers - layers.network + datagram.length - (is_ipv4 ? 0 : kIpv6Bytes);
    auto is_cut = [](const Held& held) { return held.part.start + held.part.bytes > held.frame.data.size(); };
    if (stated > kLongestPacket || std::any_of(datagram.held.begin(), datagram.held.end(), is_cut)) return false;

    std::vector<uint8_t> whole;
    whole.reserve(headers + datagram.length);
    whole.assign(head.begin(), head.begin() + headers);
    for (const auto& [offset, held] : datagram.parts) {
        const auto start = held->frame.data.begin() + held->part.start;
        whole.insert(whole.end(), start, start + held->part.bytes);
    }
    uint8_t* const ip = &whole[layers.network];
    set_be16(ip + (is_ipv4 ? 2 : 4), stated);
    if (is_ipv4) set_be16(ip + 6, be16(ip + 6) & 0x4000), set_ipv4_checksum(ip, headers - layers.network);
    else whole[first.part.next_header] = head[first.part.header];
    const uint32_t bytes = whole.size();
    ready_.push_back({std::move(whole), bytes, time});
    return true;
}

void Fragments::release(Datagram& datagram) {
    for (const Held& held : datagram.held) held_bytes_ -= held.frame.data.size();
    datagram.held.clear();
}

void Fragments::forget(Place place) {
    incomplete_ += place->held.size();
    release(*place);
    places_.erase(place->key);
    datagrams_.erase(place);
}

void Fragments::give_up() {
    while (!datagrams_.empty()) forget(datagrams_.begin());
}

}  // namespace gpunetio::eth::pcap
