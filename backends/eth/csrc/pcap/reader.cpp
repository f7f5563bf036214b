// Feeds a receiver's ring from a capture, as fast as kernels make room.
#include <new>
#include <optional>

#include "pcap/arena.hpp"
#include "pcap/fragments.hpp"

namespace gpunetio::eth::pcap {
namespace {

// A poll ends at either, and publishes; other receivers then have their turn.
constexpr uint32_t kPollRecords = 128, kPollBytes = 256 * 1024;

void set(uint64_t& word, uint64_t value) { __atomic_store_n(&word, value, __ATOMIC_RELAXED); }

class Reader {
public:
    Reader(int fd, bool is_pipe, gpunetio_eth_pcap_progress& progress) : input_(fd, is_pipe), progress_(progress) {
        progress.link_type = -1;
    }

    void attach(const gpunetio_eth_host_receiver& ring, const gpunetio_eth_pcap_reading& reading) {
        arena_.emplace(ring, reading.arena_bytes);
        fragments_.emplace(*reading.filter, reading.reassembles);
        reading_ = reading;
    }

    bool try_first() try {
        for (Record record; !is_over_;) {
            const Records::Step step = read(record);
            if (step == Records::kNotYet) return false;
            if (step == Records::kPacket) break;
        }
        return true;
    } catch (const std::bad_alloc&) {
        return run_out_of_memory(), true;
    }

    bool poll() {
        if (progress_.has_ended) return false;
        const uint32_t before = arena_->ring().produced();
        bool worked = true;
        try {
            worked = fill_ring();
        } catch (const std::bad_alloc&) {
            run_out_of_memory();
        }
        const uint32_t added = arena_->ring().produced() - before;
        set(progress_.incomplete, fragments_->incomplete());
        set(progress_.arrived, progress_.arrived + added);  // first, so that no count of kernels' is ahead
        if (is_over_) {
            __atomic_store_n(&progress_.has_ended, 1, __ATOMIC_RELEASE);  // the failure and its words
            arena_->ring().finish(progress_.failure);
        } else if (added) {
            arena_->ring().publish();
        }
        return worked;
    }

private:
    bool fill_ring() {
        uint32_t steps = 0;
        for (uint32_t bytes = 0; steps < kPollRecords && bytes < kPollBytes && !is_over_; ++steps) {
            if (!is_waiting_) {
                const Records::Step step = find_wanted();
                if (step == Records::kNotYet) break;
                if (!(is_waiting_ = step == Records::kPacket && admit())) continue;
            }
            if (!arena_->add(frame_.data, frame_.bytes, frame_.wire_bytes, frame_.time + shift_)) break;
            is_waiting_ = false, bytes += frame_.bytes;
            is_over_ = ++delivered_ == reading_.most_packets;
        }
        return steps;
    }

    // Gives kPacket if `frame_` is one that the filter takes.
    Records::Step find_wanted() {
        if (auto& ready = fragments_->ready(); !ready.empty()) {
            copy_ = std::move(ready.front());
            ready.pop_front();
            frame_ = {copy_.data.data(), uint32_t(copy_.data.size()), copy_.wire_bytes, copy_.time};
            return Records::kPacket;
        }
        Record record;
        if (const Records::Step step = read(record); step != Records::kPacket) return step;
        frame_ = to_ethernet(record, scratch_);
        const gpunetio_eth_filter& filter = *reading_.filter;
        const Layers layers = find_layers(frame_.data, frame_.bytes, frame_.wire_bytes);
        if (!matches_but_for_port(filter, frame_.data, frame_.bytes, layers)) return Records::kOther;
        const bool asks_port = is_set(filter, GPUNETIO_ETH_UDP_PORT);
        const bool may_be_udp = layers.protocol == kUdp || layers.ip_version == 6;  // behind more extension headers
        if (is_fragment(layers) && (asks_port ? may_be_udp : reading_.reassembles)) {
            fragments_->add(frame_, layers, record.interface);
            return Records::kOther;
        }
        return matches_port(filter, frame_.data, frame_.bytes, layers) ? Records::kPacket : Records::kOther;
    }

    bool admit() {
        if (!wanted_++) first_time_ = latest_time_ = frame_.time;
        latest_time_ = std::max(latest_time_, frame_.time);
        if (reading_.most_ns && int64_t(frame_.time + shift_ - first_time_) >= int64_t(reading_.most_ns)) is_over_ = true;
        else if (frame_.bytes > reading_.longest) set(progress_.too_long, progress_.too_long + 1);
        return !is_over_ && frame_.bytes <= reading_.longest;
    }

    // Gives kPacket only for one that can become Ethernet.
    Records::Step read(Record& record) {
        Records::Step step = records_.next(record);
        set(progress_.offset, input_.offset());
        if (step == Records::kInterface && !has_known_link_) {
            progress_.link_type = record.link_type;
            has_known_link_ = is_known(record.link_type);
            if (!has_known_link_ && records_.has_one_interface()) end(GPUNETIO_ETH_PCAP_LINK_TYPE);
        }
        if (step == Records::kPacket) {
            set(progress_.packets, progress_.packets + 1);
            if (!is_known(record.link_type)) set(progress_.foreign, progress_.foreign + 1), step = Records::kOther;
        }
        if (step == Records::kEnd || step == Records::kFailed) end_pass(step == Records::kFailed ? records_.failure() : 0);
        return step;
    }

    void end_pass(int failure) {
        if (fragments_) fragments_->give_up();
        if (failure == GPUNETIO_ETH_PCAP_CUT || failure == GPUNETIO_ETH_PCAP_CUT_IN_HEADER) set(progress_.offset, input_.bytes_read());
        if (input_.shortfall() == Input::kEnd && __atomic_load_n(&progress_.feed_has_failed, __ATOMIC_ACQUIRE))
            failure = GPUNETIO_ETH_PCAP_FEED;
        if (!failure && !has_known_link_ && progress_.link_type >= 0) failure = GPUNETIO_ETH_PCAP_LINK_TYPE;
        if (failure || !wanted_ || ++passes_ == reading_.passes) return end(failure);
        // Time goes on, after one of the file's mean gaps.
        const uint64_t span = latest_time_ - first_time_;
        shift_ += span + span / std::max<uint64_t>(wanted_ - 1, 1);
        wanted_ = 0;
        records_.rewind();
    }

    void end(int failure) {
        progress_.failure = failure, progress_.damage = records_.damage(), progress_.error = input_.error();
        is_over_ = true;
    }

    void run_out_of_memory() {
        end(GPUNETIO_ETH_PCAP_UNREADABLE);
        progress_.error = ENOMEM;
    }

    Input input_;
    Records records_{input_};
    gpunetio_eth_pcap_progress& progress_;
    gpunetio_eth_pcap_reading reading_ = {};
    std::optional<Arena> arena_;
    std::optional<Fragments> fragments_;

    Frame frame_ = {};  // the last one found, which lasts until the next
    Copy copy_;         // its bytes, if they were fragments
    bool is_waiting_ = false;  // `frame_` is wanted, and has found no room yet
    bool is_over_ = false, has_known_link_ = false;
    uint64_t delivered_ = 0, passes_ = 0, shift_ = 0;
    uint64_t wanted_ = 0, first_time_ = 0, latest_time_ = 0;  // in this pass
    uint8_t scratch_[kLongestFrame];
};

}  // namespace
}  // namespace gpunetio::eth::pcap

using gpunetio::eth::pcap::Reader;

void* gpunetio_eth_pcap_open(int fd, int is_pipe, gpunetio_eth_pcap_progress* progress) try {
    return new Reader(fd, is_pipe, *progress);
} catch (const std::bad_alloc&) {
    return nullptr;
}

int gpunetio_eth_pcap_try_first(void* reader) { return static_cast<Reader*>(reader)->try_first(); }

void gpunetio_eth_pcap_attach(void* reader, const gpunetio_eth_host_receiver* ring, const gpunetio_eth_pcap_reading* reading) {
    static_cast<Reader*>(reader)->attach(*ring, *reading);
}

int gpunetio_eth_pcap_poll(void* reader) { return static_cast<Reader*>(reader)->poll(); }

void gpunetio_eth_pcap_close(void* reader) { delete static_cast<Reader*>(reader); }
