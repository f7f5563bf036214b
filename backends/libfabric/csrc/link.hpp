// A queue's endpoint: numbered messages to and from one peer, and the completions of writes and reads.
#pragma once

#include <algorithm>
#include <deque>
#include <map>
#include <optional>

#include "domain.hpp"
#include "messages.hpp"

namespace gpunetio::ofi {

constexpr unsigned kRequests = 32;  // unanswered at one time

// Whatever is handed to the provider starts with this.
struct Operation {
    fi_context2 scratch;  // the provider's, under FI_CONTEXT and FI_CONTEXT2
    enum Type : uint8_t { sending, receiving, write, read, request, tray } type;
    bool done;
};

// Holds a bundle's bytes. It is written to the peer's tray of the same number, and is `done` unless that is under way.
struct Tray : Operation {
    uint8_t* start;
    fi_rma_iov target;
};

// Paces the attempts that a provider refuses, and times them.
class Refusals {
public:
    bool is_next_due() const { return Clock::now() >= last_ + pause(); }

    // Gives how long they have lasted. A longer gap than planned means that the process was suspended, as its peer
    // may have been.
    Clock::duration note_one() {
        const Clock::time_point now = Clock::now();
        lasted_ += std::min<Clock::duration>(now - last_, pause() + std::chrono::milliseconds(100));
        last_ = now;
        return lasted_;
    }

private:
    Clock::duration pause() const { return lasted_ / 8; }

    Clock::time_point last_ = Clock::now();
    Clock::duration lasted_{};
};

class Link {
public:
    Link(gpunetio_ofi_domain& domain, uint64_t token);
    ~Link() { cut(GPUNETIO_OFI_PEER_CLOSED); }

    const Endpoint& endpoint() const { return endpoint_; }
    void connect(const char* name, uint64_t token);
    bool connected() const { return peer_token_; }
    bool has_talked() const { return sent_ || received_; }

    // Why nothing more can cross, or 0.
    uint32_t broken() const { return broken_; }
    // Closes the endpoint, after which the provider touches no memory for it. That may wait for running kernels, as
    // when cxi unregisters memory from CUDA, so fail those first.
    void cut(uint32_t why);
    void note_break(uint32_t why) { broken_ = broken_ ? broken_ : why; }

    // Calls `finished` with each write or read that is complete. True if anything happened.
    template <class Finished>
    bool progress(Finished finished);

    // The peer's next message in sequence, until it is released.
    const Message* peek();
    void release();

    // A blank message, if one is free. It is taken only by send().
    Message* draft();
    void send(const Standing& standing);
    bool all_sent() const { return free_.size() == kLetters; }

    // Trays exist only if this is not 0.
    uint64_t tray_key() const { return tray_registration_ ? fi_mr_key(tray_registration_.get()) : 0; }
    Tray& own_tray(uint64_t number) { return trays_[number]; }
    Tray& peers_tray(uint64_t number) { return trays_[kTrays + number]; }
    // Its first `bytes` land before the next message does.
    void send_tray(Tray& tray, uint64_t bytes, uint64_t key);

    // False if the provider did not take it.
    bool transfer(Operation& operation, fi_msg_rma& description);
    // The word that a put_value of this piece is written from, and its descriptor.
    uint64_t* value_word(uint64_t piece) { return &memory_->values[piece % GPUNETIO_OFI_WINDOW]; }
    void* own_descriptor() const { return registration_ ? fi_mr_desc(registration_.get()) : nullptr; }

    // The region's registration for this endpoint; null, with the link broken, if the provider refuses it.
    fid_mr* registration(uint64_t number, const Region& region);
    void forget(uint64_t number) { bound_.erase(number); }

private:
    // Room for one side's requests, its answers to the other's, and news.
    static constexpr unsigned kLetters = 2 * kRequests + 8;

    struct Letter : Operation {
        uint64_t bytes;
        Message message;
    };
    struct Memory {
        Letter outgoing[kLetters], incoming[kLetters];
        uint64_t values[GPUNETIO_OFI_WINDOW];
    };

    template <class Call>
    bool attempt(Call call);
    void make_trays();
    void hand_over();
    bool start(Letter& letter);
    bool start(Tray& tray);
    void sort_arrivals();
    void take_error();
    void take_event();

    gpunetio_ofi_domain& domain_;
    std::unique_ptr<Memory> memory_{new Memory};  // not zeroed, so that unused pages cost nothing
    std::unique_ptr<uint8_t[]> tray_memory_;      // nor is this
    Tray trays_[2 * kTrays];
    Endpoint endpoint_;
    Owned<fid_mr> registration_, tray_registration_;
    std::unordered_map<uint64_t, Owned<fid_mr>> bound_;
    std::vector<Letter*> free_, to_post_, arrived_;
    std::deque<Operation*> to_send_;  // letters and trays
    std::map<uint64_t, Letter*> inbox_;  // by sequence: completions may come in any order
    uint64_t token_, peer_token_ = 0, sent_ = 0, received_ = 0;
    unsigned with_provider_ = 0;  // sends, writes and reads
    uint32_t broken_ = 0;
    std::optional<Refusals> refusals_;
};

template <class Finished>
bool Link::progress(Finished finished) {
    if (!endpoint_.ep) return false;
    constexpr int kAtOnce = 64;
    fi_cq_msg_entry entries[kAtOnce];
    ssize_t count;
    bool any = false;
    do {
        count = fi_cq_read(endpoint_.cq.get(), entries, kAtOnce);
        for (ssize_t i = 0; i < count; ++i) {
            auto* operation = static_cast<Operation*>(entries[i].op_context);
            any = true;
            if (!operation || entries[i].flags & FI_REMOTE_WRITE) continue;
            if (operation->type == Operation::receiving) {
                arrived_.push_back(static_cast<Letter*>(operation));
                arrived_.back()->bytes = entries[i].len;
                continue;
            }
            --with_provider_;
            if (operation->type == Operation::sending) free_.push_back(static_cast<Letter*>(operation));
            else if (operation->type == Operation::tray) operation->done = true;
            else finished(*operation);
        }
        if (count == -FI_EAVAIL) take_error();
        else if (count < 0 && count != -FI_EAGAIN) note_break(GPUNETIO_OFI_PROVIDER | uint32_t(-count) << 8);
    } while (count == kAtOnce || count == -FI_EAVAIL || (count > 0 && broken_));
    if (!any && endpoint_.eq) take_event();
    if (connected()) sort_arrivals();
    hand_over();
    return any;
}

}  // namespace gpunetio::ofi
