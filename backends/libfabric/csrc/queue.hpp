// One queue on the host thread. Puts and gets are the provider's writes and reads. All else is a request that the
// peer's thread executes, so it needs no atomics or ordering from the provider, and reaches GPU memory too. So is a
// bundle of small puts or gets.
#pragma once

#include <unordered_set>

#include "link.hpp"

namespace gpunetio::ofi {

class Queue {
public:
    Queue(gpunetio_ofi_domain& domain, const gpunetio_ofi_rings& rings, uint64_t token);

    uint64_t post(uint64_t first, uint64_t end);
    bool poll();

    // Closing a region: the peer is told to let go of it, and then nothing under way may touch it.
    void revoke(uint64_t region);
    bool still_uses(uint64_t region) const;
    void forget(uint64_t region);

    // Closing the queue: it stops posting, lets what is under way finish, and then tells the peer.
    void stop() { stopped_ = true; }
    bool is_quiet() const { return link.broken() || retired_ == issued_; }
    void leave();
    bool has_left() const { return link.broken() || !mine_.leaving || (told_.leaving && link.all_sent()); }

    // Rises for as long as the peer is answering.
    uint64_t pulse() const { return retired_ + theirs_.executed + mine_.executed; }
    void abandon(uint32_t why) { fail(why), link.cut(why); }

    gpunetio_ofi_domain& domain;
    Link link;
    bool peer_is_here = false;  // in this process

private:
    // One write, read or request. A post may take many, and one write may carry several posts.
    struct Piece : Operation {
        uint64_t finishes;  // the ring's index, once this and all earlier pieces are done
        Kind kind;          // of a request
        bool overtakable;   // a write that a later message may pass
        uint64_t region, address, bytes;  // where an answer belongs
        unsigned tray;                    // of a bundle
    };

    // What a post may touch, once checked.
    struct Access {
        uint32_t failure = 0;
        const Region* local = nullptr;
        const Grant* remote = nullptr;
        bool unknown = false;  // the peer has yet to be asked
        bool direct = false;

        // Of a put or get: the provider reaches both ends, and neither is a GPU's.
        bool joins_hosts() const { return direct && !local->copier && !remote->on_gpu; }
    };

    // requester.cpp
    const gpunetio_ofi_post& entry(uint64_t index) const { return posts_[index & (depth_ - 1)]; }
    Access examine(const gpunetio_ofi_post& post) const;
    bool advance(uint64_t& index, uint64_t end);
    bool start_transfer(uint64_t& index, uint64_t end, Access access);
    bool start_request(uint64_t& index, const Access& access);
    void look_up(uint64_t index);
    Piece& next_piece(Operation::Type type, uint64_t finishes);
    void send_request(Message& message, Piece& piece);
    void finish_transfer(Piece& piece);
    void take_answer(const Message& message);
    void discard(uint32_t why);
    void take_count(uint64_t executed);
    void retire();

    // bundles.cpp
    enum class Bundling { started, must_wait, unsuited };
    Bundling start_bundle(uint64_t& index, uint64_t end, Access access);
    void unpack_gets(const Piece& piece);
    bool has_tray_for(const Header& request);
    uint32_t serve_bundle(const Message& request, Message& answer);

    // responder.cpp
    uint32_t execute(const Message& request, Message& answer);
    uint32_t grant(uint64_t number, Message& answer);
    uint32_t apply_atomic(const Header& request, const Region& region, Message& answer);
    uint32_t deliver(const Message& request);

    // queue.cpp
    bool read_messages();
    void tell();
    bool keep_in_touch(bool worked);
    void fail(uint32_t code);
    bool has_failed() const;

    const gpunetio_ofi_post* posts_;
    gpunetio_ofi_receive* receives_;
    gpunetio_ofi_progress* progress_;
    const uint32_t* receive_doorbell_;
    gpunetio_report* report_;
    const uint64_t depth_, first_index_;

    Standing mine_{}, told_{}, theirs_{};
    bool stopped_ = false;

    Piece pieces_[GPUNETIO_OFI_WINDOW];
    uint64_t issued_ = 0, retired_ = 0;  // pieces
    uint64_t started_bytes_ = 0;         // of the post at the ring's head
    uint64_t ceiling_ = UINT64_MAX;      // on the index that kernels are told
    uint64_t sends_ = 0;
    std::deque<Piece*> requests_;  // that the peer has yet to count
    unsigned transfers_ = 0, overtakable_ = 0, data_requests_ = 0;  // under way
    bool looking_up_ = false;
    std::unordered_map<uint64_t, Grant> grants_;       // from the peer, by its region
    std::unordered_map<uint64_t, uint64_t> last_use_;  // by local region: how many pieces must retire to free it

    uint32_t trays_taken_ = 0;             // a bit for each
    std::vector<Part> own_parts_[kTrays];  // this end's places, for the bundle in each
    uint64_t after_bundle_ = 0;            // `issued_`, just after the last bundle that was not a run's rest

    std::unordered_set<uint64_t> granted_;  // to the peer
    uint64_t delivered_ = 0;                // sends

    bool nudge_owed_ = false, has_written_ = false;
    Clock::time_point last_told_, last_announced_, last_work_, last_stir_;
};

}  // namespace gpunetio::ofi

struct gpunetio_ofi_queue : gpunetio::ofi::Queue {
    using Queue::Queue;
};
