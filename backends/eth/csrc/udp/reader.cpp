// Reads sockets' datagrams straight into a ring's slots, and writes headers in front of them.
#include <gpunetio/eth/filter.h>
#include <netinet/udp.h>
#include <poll.h>
#include <sched.h>
#include <sys/epoll.h>
#include <sys/socket.h>

#include <atomic>
#include <cerrno>
#include <mutex>
#include <new>
#include <unordered_map>

#include "host/clock.hpp"
#include "udp/addresses.hpp"
#include "udp/headers.hpp"
#include "udp/slots.hpp"

namespace gpunetio::eth::udp {
namespace {

constexpr uint32_t kBatch = 64;
// Datagrams may wait this long in the socket for a full ring, which forgives a short stall. Then they are read and
// counted as lost, since those in a socket can be neither counted nor kept fresh.
constexpr uint64_t kGraceNs = 20000000;
constexpr uint64_t kCatchUpNs = 5 * kGraceNs;  // a flooded socket is never empty
constexpr uint32_t kTrainBytes = 65536;

// What Linux says about a datagram.
struct Envelope {
    SocketAddress peer;
    alignas(cmsghdr) uint8_t control[CMSG_SPACE(sizeof(timespec)) + CMSG_SPACE(sizeof(in6_pktinfo)) +
                                     CMSG_SPACE(sizeof(int))];
};

// One read: a datagram, or with UDP_GRO a train of them from one flow, all but the last of one size.
struct Arrival {
    Flow flow;
    uint64_t time;
    uint32_t segment_bytes;  // 0 for a lone datagram
};

class Reader {
public:
    Reader(const gpunetio_eth_host_receiver& ring, Socket* sockets, uint32_t count, int watcher,
           const gpunetio_eth_filter* filter, uint32_t slot_bytes, uint32_t longest_frame, bool coalesces)
        : ring_(ring), free_(ring_, slot_bytes), socket_(sockets), watcher_(count > 1 ? watcher : -1),
          filter_(filter), longest_frame_(longest_frame), coalesces_(coalesces), expects_ipv6_(!sockets->ipv4) {
        for (uint32_t i = 0; i < count; ++i) by_descriptor_[sockets[i].fd] = sockets + i;
        const bool has_ipv4 = std::any_of(sockets, sockets + count, [](const Socket& one) { return one.ipv4; });
        for (uint32_t i = 0; i < kBatch; ++i) {
            payloads_[i].iov_len = longest_frame - header_bytes(!has_ipv4);
            renew(i);
        }
    }

    bool poll() {
        if (counting_.load(std::memory_order_relaxed)) return false;  // or the lock would hardly ever be free
        std::unique_lock lock(turn_, std::try_to_lock);
        return lock && step().worked;
    }

    gpunetio_eth_udp_counts count(bool catch_up) {
        if (catch_up) read_backlog();
        return {load(counts_.arrived), load(counts_.ring_full), load(counts_.too_long)};
    }

private:
    struct Step {
        bool worked, emptied;
    };

    static uint64_t load(const uint64_t& count) { return __atomic_load_n(&count, __ATOMIC_RELAXED); }
    static void add(uint64_t& count, uint64_t more) { __atomic_store_n(&count, count + more, __ATOMIC_RELAXED); }

    // The caller reads in the host thread's place, since that may be asleep.
    void read_backlog() {
        ++counting_;
        {
            std::lock_guard lock(turn_);
            pollfd readable{watcher_ < 0 ? socket_->fd : watcher_, POLLIN, 0};
            for (uint64_t end = read_clock(CLOCK_MONOTONIC) + kCatchUpNs; read_clock(CLOCK_MONOTONIC) < end;) {
                Step done = step();
                if (done.emptied || !::poll(&readable, 1, 0)) break;
                if (!done.worked) sched_yield();
            }
        }
        --counting_;
    }

    Step step() {
        if (failed_) return {false, true};
        free_.reclaim(ring_);
        const bool has_room = this->has_room();
        if (!has_room) {
            uint64_t now = read_clock(CLOCK_MONOTONIC);
            if (!full_since_) full_since_ = now;
            if (now - full_since_ < kGraceNs) return {false, false};
        }
        const uint32_t first = ring_.produced();
        Step done = watcher_ < 0 ? read(kBatch, has_room) : read_each(has_room);
        if (done.emptied && has_room) full_since_ = 0;
        if (uint32_t kept = ring_.produced() - first) {
            add(counts_.arrived, kept);  // first, so that it is never behind what kernels have taken
            ring_.publish();
        }
        return done;
    }

    Step read(uint32_t most, bool has_room) {
        return coalesces_ ? read_train() : has_room ? read_batch(std::min(free_.count(), most)) : discard();
    }

    // The sockets share one batch, so that a backlog comes out in nearly the order in which it came.
    Step read_each(bool has_room) {
        epoll_event ready[kBatch];
        const int count = epoll_wait(watcher_, ready, kBatch, 0);
        Step all{false, count < int(kBatch)};
        for (int i = 0; i < count && !failed_; ++i) {
            if (has_room && !this->has_room()) return {true, false};
            socket_ = by_descriptor_[ready[i].data.fd];
            const Step done = read(kBatch / count, has_room);
            all = {all.worked || done.worked, all.emptied && done.emptied};
        }
        return all;
    }

    bool has_room() const { return free_.count() >= (coalesces_ ? std::min(kBatch, ring_.depth() / 2) : 1); }

    uint32_t receive(mmsghdr* messages, uint32_t most) {
        int count = recvmmsg(socket_->fd, messages, most, MSG_DONTWAIT | MSG_TRUNC, nullptr);
        if (count >= 0) return count;
        failed_ = errno != EAGAIN && errno != EINTR && errno != ENOMEM;
        if (failed_) ring_.finish(errno);
        return 0;
    }

    Step discard() {
        if (filter_) return discard_matching();
        uint32_t count = receive(unread_, kBatch);
        add(counts_.ring_full, count);
        return {count > 0, count < kBatch};
    }

    // Only what the filter takes counts as lost.
    Step discard_matching() {
        for (uint32_t i = 0; i < kBatch; ++i) messages_[i].msg_hdr.msg_iovlen = 0;
        const uint32_t count = receive(messages_, kBatch);
        for (uint32_t i = 0; i < kBatch; ++i) {
            if (i < count) add(counts_.ring_full, is_wanted(describe(messages_[i].msg_hdr)));
            renew(i);
        }
        return {count > 0, count < kBatch};
    }

    bool is_wanted(const Arrival& arrival) const {
        if (!filter_) return true;
        uint8_t headers[header_bytes(true)];
        write_headers(headers, arrival.flow, 0);
        return matches(*filter_, headers, header_bytes(arrival.flow.ipv6));
    }

    Step read_batch(uint32_t most) {
        for (uint32_t i = 0; i < most; ++i) payloads_[i].iov_base = expected_place(i);
        uint32_t count = receive(messages_, most);
        for (uint32_t i = 0; i < count; ++i) {
            deliver(describe(messages_[i].msg_hdr), payloads_[i].iov_base, messages_[i].msg_len);
            renew(i);
        }
        return {count > 0, count < most};
    }

    // It is scattered over slots in the belief that it is like the last. If not, it is gathered again in `train_`.
    Step read_train() {
        const uint32_t slots = std::min(expected_count_, free_.count()), stride = expected_bytes_;
        for (uint32_t i = 0; i < slots; ++i) payloads_[i] = {expected_place(i), stride};
        payloads_[slots] = {train_ + slots * stride, kTrainBytes - slots * stride};
        renew(0);
        messages_->msg_hdr.msg_iovlen = slots + 1;
        if (!receive(messages_, 1)) return {false, true};

        const Arrival arrival = describe(messages_->msg_hdr);
        const uint32_t bytes = messages_->msg_len, each = arrival.segment_bytes ? arrival.segment_bytes : bytes;
        const uint32_t count = bytes ? (bytes + each - 1) / each : 1;
        const bool in_place = count <= slots && (count == 1 ? bytes <= stride : each == stride);
        for (uint32_t i = 0; !in_place && i < slots && i * stride < bytes; ++i)
            memcpy(train_ + i * stride, payloads_[i].iov_base, stride);
        for (uint32_t i = 0; i < count; ++i) {
            uint32_t size = std::min(each, bytes - i * each);
            if (i * each + size > kTrainBytes) add(counts_.too_long, 1);  // Linux cut the train short
            else deliver(arrival, in_place ? payloads_[i].iov_base : train_ + i * each, size);
        }
        if (each && header_bytes(arrival.flow.ipv6) + each <= longest_frame_) {
            uint32_t longest_train = std::max(count, each == stride ? expected_count_ : 0);
            expected_count_ = std::min({longest_train, kBatch - 1, kTrainBytes / each});
            expected_bytes_ = each;
        }
        return {true, false};
    }

    void deliver(const Arrival& arrival, const void* data, uint32_t payload_bytes) {
        if (!is_wanted(arrival)) return;
        const uint32_t headers = header_bytes(expects_ipv6_ = arrival.flow.ipv6), bytes = headers + payload_bytes;
        if (bytes > longest_frame_) return add(counts_.too_long, 1);
        if (!free_.count()) return add(counts_.ring_full, 1);
        uint64_t offset = free_.take();
        uint8_t* frame = ring_.frames() + offset;
        // It is in place already, unless it is unlike those before it, or follows one that was too long.
        if (frame + headers != data) memmove(frame + headers, data, payload_bytes);
        write_headers(frame, arrival.flow, payload_bytes);
        ring_.add(offset, bytes, bytes, arrival.time);
    }

    // For the payload of the packet that many after the next.
    uint8_t* expected_place(uint32_t ahead) const {
        return ring_.frames() + free_.peek(ahead) + header_bytes(expects_ipv6_);
    }

    Arrival describe(msghdr& message) {
        const uint8_t* destination = socket_->address;
        Arrival found = {};
        for (cmsghdr* part = CMSG_FIRSTHDR(&message); part; part = CMSG_NXTHDR(&message, part)) {
            if (part->cmsg_level == SOL_SOCKET && part->cmsg_type == SCM_TIMESTAMPNS) {
                timespec arrival;
                memcpy(&arrival, CMSG_DATA(part), sizeof arrival);
                found.time = arrival.tv_sec * 1000000000ull + arrival.tv_nsec;
            } else if (part->cmsg_level == IPPROTO_UDP && part->cmsg_type == UDP_GRO) {
                memcpy(&found.segment_bytes, CMSG_DATA(part), sizeof found.segment_bytes);
            } else if (part->cmsg_level == IPPROTO_IP && part->cmsg_type == IP_PKTINFO) {
                destination = CMSG_DATA(part) + offsetof(in_pktinfo, ipi_addr);
            } else if (part->cmsg_level == IPPROTO_IPV6 && part->cmsg_type == IPV6_PKTINFO) {
                destination = CMSG_DATA(part) + offsetof(in6_pktinfo, ipi6_addr);
            }
        }
        found.flow = flow_from(*static_cast<const SocketAddress*>(message.msg_name), destination);
        return found;
    }

    Flow flow_from(const SocketAddress& peer, const uint8_t* destination) {
        if (!socket_->ipv6)
            return {false, reinterpret_cast<const uint8_t*>(&peer.v4.sin_addr), destination,
                    ntohs(peer.v4.sin_port), socket_->port};
        if (peer.v6.sin6_scope_id) __atomic_store_n(&socket_->zone, peer.v6.sin6_scope_id, __ATOMIC_RELAXED);
        uint32_t prefix = socket_->ipv4 && IN6_IS_ADDR_V4MAPPED(&peer.v6.sin6_addr) ? kMappedPrefix : 0;
        return {!prefix, peer.v6.sin6_addr.s6_addr + prefix, destination + prefix,
                ntohs(peer.v6.sin6_port), socket_->port};
    }

    // Linux overwrites the lengths.
    void renew(uint32_t i) {
        Envelope& envelope = envelopes_[i];
        messages_[i].msg_hdr = {&envelope.peer, sizeof envelope.peer, &payloads_[i], 1,
                                envelope.control, sizeof envelope.control, 0};
    }

    RingWriter ring_;
    FreeSlots free_;
    Socket* socket_;  // that is being read
    std::unordered_map<int, Socket*> by_descriptor_;
    const int watcher_;
    const gpunetio_eth_filter* const filter_;
    const uint32_t longest_frame_;
    const bool coalesces_;
    bool expects_ipv6_, failed_ = false;
    uint32_t expected_bytes_ = 0, expected_count_ = 0;  // of the next train's datagrams
    uint64_t full_since_ = 0;  // when the ring filled, if the backlog has lasted since
    gpunetio_eth_udp_counts counts_ = {};
    std::mutex turn_;  // between the host thread and whoever counts
    std::atomic<int> counting_{0};
    mmsghdr messages_[kBatch] = {}, unread_[kBatch] = {};
    iovec payloads_[kBatch];
    Envelope envelopes_[kBatch];
    uint8_t train_[kTrainBytes];
};

}  // namespace
}  // namespace gpunetio::eth::udp

using gpunetio::eth::udp::Reader;

void* gpunetio_eth_udp_reader(const gpunetio_eth_host_receiver* ring, gpunetio_eth_udp_socket* sockets, uint32_t count,
                              int watcher, const gpunetio_eth_filter* filter, uint32_t slot_bytes, uint32_t longest_frame,
                              int coalesces) try {
    return new Reader(*ring, sockets, count, watcher, filter, slot_bytes, longest_frame, coalesces);
} catch (const std::bad_alloc&) {
    return nullptr;
}

void gpunetio_eth_udp_free_reader(void* reader) { delete static_cast<Reader*>(reader); }

int gpunetio_eth_udp_read(void* reader) { return static_cast<Reader*>(reader)->poll(); }

gpunetio_eth_udp_counts gpunetio_eth_udp_count(void* reader, int catch_up) {
    return static_cast<Reader*>(reader)->count(catch_up);
}
