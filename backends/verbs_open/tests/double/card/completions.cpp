// What the card tells the host: completion entries (struct mlx5_cqe64 in mlx5dv.h) and events.
#include <fcntl.h>
#include <sys/socket.h>
#include <unistd.h>

#include "ethernet.hpp"
#include "wire.hpp"

namespace card {

enum Kind : uint8_t { REQUESTER, GOT_WRITE_IMM, GOT_SEND, GOT_SEND_IMM, REQUESTER_ERROR = 13, RESPONDER_ERROR };
constexpr uint8_t WANTS_COMPLETION = 0x08, SCATTERED_32 = 0x04;

Events::Events(size_t event_bytes) : event_bytes(event_bytes) {
    int failed = socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends);
    require(!failed, errno, "no descriptor for events");
}

Events::~Events() { close(ends[0]), close(ends[1]); }

int Events::open() const {
    int fd = fcntl(ends[0], F_DUPFD_CLOEXEC, 0);
    require(fd >= 0, errno, "no descriptor for events");
    return fd;
}

void Events::post(uint64_t object, uint32_t type) {
    if (!object) return;  // made by DevX, and so unknown to libibverbs
    ib_uverbs_async_event_desc event{object, type, 0};
    if (send(ends[1], &event, event_bytes, MSG_DONTWAIT | MSG_NOSIGNAL) > 0) posted[object]++;
}

void Events::post_bytes(const void* event) { send(ends[1], event, event_bytes, MSG_DONTWAIT | MSG_NOSIGNAL); }

uint32_t Events::withdraw(uint64_t object) {
    if (!posted.count(object)) return 0;
    std::vector<ib_uverbs_async_event_desc> unread;
    for (ib_uverbs_async_event_desc event{}; recv(ends[0], &event, event_bytes, MSG_DONTWAIT) > 0;)
        unread.push_back(event), posted[event.element]--;
    for (auto& event : unread)
        if (event.element != object) post(event.element, event.event_type);
    return posted.extract(object).mapped();
}

void fail(QueuePair& qp, const char* why, std::optional<Event> event) {
    if (qp.state == ERROR) return;
    finish_copies();
    enter(qp, ERROR);
    Line("queue_error")("qpn", qp.number).text("why", why).write();
    if (event) qp.context->events.post(qp.user_handle, *event), post_devx_event(&qp, nullptr, *event);
}

static bool is_full(CompletionQueue& cq) {
    auto seems_full = [&] { return ((cq.produced - cq.consumed) & 0xffffff) >= cq.count; };
    if (seems_full() || !cq.record.on_gpu) cq.consumed = read_record(cq.record);
    return seems_full();
}

static void push(QueuePair& qp, CompletionQueue& cq, uint8_t* entry, Kind kind, uint8_t opcode, uint32_t counter) {
    if (!cq.overrun && !cq.ignore_overrun && is_full(cq)) {
        cq.overrun = true;
        cq.context->events.post(cq.user_handle, CQ_ERROR), post_devx_event(nullptr, &cq, CQ_ERROR);
    }
    if (cq.overrun) return fail(qp, "the completion queue overran", QP_FATAL);
    put32(entry + 32, qp.user_index);
    put32(entry + 56, uint32_t(opcode) << 24 | qp.number);
    entry[60] = counter >> 8, entry[61] = counter;
    uint8_t* slot = cq.entries + size_t((cq.collapsed ? 0 : cq.produced % cq.count) + 1) * cq.entry_bytes - BLOCK;
    // Whole words, and last the one that hands the entry over.
    entry[63] |= kind << 4 | (cq.produced++ / cq.count & 1);
    if (uint64_t address = reinterpret_cast<uint64_t>(slot); cq.entries_on_gpu) {
        // All that a plain requester's CQE has to say is in its last word, so one copy serves.
        uint32_t body = kind == REQUESTER && !qp.raw && !(entry[63] & SCATTERED_32) ? 0 : BLOCK - 8;
        if (body) start_write(address, entry, body);
        return start_write(address + body, entry + body, BLOCK - body);
    }
    finish_copies();
    for (uint32_t at = 0; at < BLOCK; at += 8) {
        uint64_t word;
        memcpy(&word, entry + at, 8);
        __atomic_store_n(reinterpret_cast<uint64_t*>(slot + at), word, __ATOMIC_RELEASE);
    }
}

bool is_scattered(const QueuePair& qp, const Work& work) {
    return qp.scatter_fetches && work.flags & WANTS_COMPLETION && work.message.total && work.message.total <= 32;
}

void complete_send(QueuePair& qp, const Work& work, Syndrome syndrome, const uint8_t* scattered) {
    const Piece& message = work.message;
    uint32_t index = qp.completed;
    qp.completed += work.blocks;
    qp.offset = 0;
    if (the().trace) {
        Line line("entry");
        line("qpn", qp.number)("index", index)("opcode", message.opcode)("length", message.total);
        line("inline", !work.inlined.empty())("flags", work.flags)("rkey", message.key)("syndrome", syndrome);
        uint8_t block[BLOCK];
        read_send_block(qp, index, block);
        line.hex("bytes", block, BLOCK).write();
    }
    if (!syndrome && !(work.flags & WANTS_COMPLETION)) return;
    uint8_t entry[BLOCK] = {};
    if (fetches(message.opcode) && !syndrome) put32(entry + 44, message.total);
    if (scattered) memcpy(entry, scattered, message.total), entry[63] = SCATTERED_32;
    if (qp.raw && !syndrome) put64(entry + 48, timestamp(*qp.send_cq, read_clock()));
    else entry[55] = syndrome;
    push(qp, *qp.send_cq, entry, syndrome ? REQUESTER_ERROR : REQUESTER, message.opcode, index);
}

void complete_receive(QueuePair& qp, const Piece& piece, Syndrome syndrome, const uint8_t* scattered) {
    uint8_t entry[BLOCK] = {};
    Kind kind = piece.opcode == WRITE_IMM ? GOT_WRITE_IMM : piece.opcode == SEND ? GOT_SEND : GOT_SEND_IMM;
    if (syndrome) {
        kind = RESPONDER_ERROR;
        entry[55] = syndrome;
    } else {
        if (scattered) memcpy(entry, scattered, piece.total), entry[63] = SCATTERED_32;
        put32(entry + 36, piece.immediate);
        put32(entry + 44, piece.total);
    }
    push(qp, *qp.receive_cq, entry, kind, 0, qp.received++);
}

// An error's syndrome lies where the timestamp would.
void complete_frame(QueuePair& qp, uint32_t length, uint64_t time, Syndrome syndrome) {
    if (syndrome) return complete_receive(qp, {}, syndrome);
    uint8_t entry[BLOCK] = {};
    put32(entry + 44, length);
    put64(entry + 48, timestamp(*qp.receive_cq, time));
    push(qp, *qp.receive_cq, entry, GOT_SEND, 0, qp.received++);
}

// The record's second word holds an arming sequence number and the consumer's index.
void notify(CompletionQueue& cq) {
    uint32_t armed = read_record(cq.record + 1);
    int sequence = armed >> 28 & 3;
    if (sequence == cq.fired || !((cq.produced - armed) & 0xffffff)) return;
    cq.fired = sequence;
    cq.channel->post(cq.user_handle);
}

}  // namespace card
