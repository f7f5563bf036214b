// The sending half of a reliable connection.
#include <algorithm>

#include "wire.hpp"

namespace card {

constexpr uint8_t FENCE = 0x80, FOR_EVER = 7;
constexpr uint64_t FLUSH_PERIOD = 50'000'000;  // between reads of a failed queue's receive record in GPU memory

// InfiniBand's encodings, in nanoseconds.
static uint64_t ack_timeout(const QueuePair& qp) {
    return 4096ull << (qp.attributes.timeout ? qp.attributes.timeout : 14);  // 0 never gives up
}
static uint64_t rnr_delay(uint8_t code) {
    if (code == 1) return 10'000;
    if (code == 0) code = 32;
    return (code % 2 ? 15'000ull : 10'000ull) << code / 2;
}

static void give_up(QueuePair& qp, const Work& work, Syndrome syndrome) {
    complete_send(qp, work, syndrome);
    fail(qp, ("a send entry failed with syndrome " + std::to_string(syndrome)).c_str());
}

static void lose_request(QueuePair& qp) {
    qp.awaited = 0;
    qp.timeouts++;
    qp.resume_at = now() + ack_timeout(qp);
}

static bool stays_local(const Work& work) {
    return work.fault || work.message.opcode == NOP || work.message.opcode == DUMP;
}

// Like a card, this reads the payloads of later entries before earlier ones have completed.
static Bytes build_request(QueuePair& qp, uint32_t room) {
    static uint64_t serial;
    Bytes packet(sizeof(Header));
    packet.reserve(sizeof(Header) + MAX_PIECES * sizeof(Piece) + room);  // reads are under way as it grows
    qp.in_flight.clear();
    uint32_t psn = qp.attributes.sq_psn, offset = qp.offset, mtu = mtu_bytes(qp.path.mtu);
    size_t most = qp.refusals || qp.timeouts ? 1 : MAX_PIECES;
    for (uint32_t index = qp.completed; index != qp.rung && qp.in_flight.size() < most && room >= mtu; offset = 0) {
        Work work = parse_send(qp, index);
        if (stays_local(work) || (work.flags & FENCE && index != qp.completed)) break;
        Piece piece = work.message;
        if (offset > piece.total) break;
        piece.psn = psn, piece.offset = offset, piece.length = std::min(piece.total - offset, room / mtu * mtu);
        memcpy(extend(packet, sizeof piece), &piece, sizeof piece);
        if (!work.inlined.empty())
            memcpy(extend(packet, piece.length), work.inlined.data() + offset, piece.length);
        else if (!fetches(piece.opcode))
            gather(qp, work.segments, offset, extend(packet, piece.length), piece.length);
        psn = next_psn(piece, qp.path.mtu), room -= piece.length, index += work.blocks;
        qp.in_flight.emplace_back(std::move(work), piece);
        if (!piece.last()) break;
    }
    finish_reads();
    qp.awaited = ++serial;
    uint32_t pieces = qp.in_flight.size();
    Header header{Verdict::REQUEST, OK, 0, qp.number, qp.attributes.dest_qp_num, pieces, serial, qp.path};
    memcpy(packet.data(), &header, sizeof header);
    return packet;
}

void take_answer(const Bytes& packet) {
    Header header = header_of(packet);
    auto found = the().qps.find(header.to);
    if (found == the().qps.end() || found->second.awaited != header.serial) return;
    QueuePair& qp = found->second;
    qp.awaited = qp.resume_at = 0;
    if (qp.in_flight.empty()) return fail(qp, "an entry changed while the card was reading it", QP_FATAL);
    const uint8_t* fetched = packet.data() + sizeof header;
    for (uint32_t i = 0; i < header.pieces && qp.state == RTS; i++) {
        auto& [work, piece] = qp.in_flight[i];
        const uint8_t* scattered = fetches(piece.opcode) && is_scattered(qp, work) ? fetched : nullptr;
        if (fetches(piece.opcode)) {
            if (!scattered && !scatter(qp, work.segments, piece.offset, fetched, piece.length))
                return give_up(qp, work, LOCAL_PROTECTION);
            fetched += piece.length;
        }
        qp.timeouts = qp.refusals = 0;
        qp.attributes.sq_psn = next_psn(piece, qp.path.mtu);
        qp.offset += piece.length;
        if (piece.last()) complete_send(qp, work, OK, scattered);
    }
    if (header.verdict == Verdict::DONE || qp.state != RTS) return;
    if (header.verdict == Verdict::DROPPED) return lose_request(qp);
    const Work& work = qp.in_flight[header.pieces].first;
    if (header.verdict == Verdict::FAILED) return give_up(qp, work, header.syndrome);
    if (++qp.refusals > qp.attributes.rnr_retry && qp.attributes.rnr_retry != FOR_EVER)
        return give_up(qp, work, RNR_RETRIES);
    qp.timeouts = 0;
    qp.resume_at = now() + rnr_delay(header.rnr_timer);
}

static bool flush(QueuePair& qp) {
    uint32_t before = qp.completed + qp.received;
    while (qp.completed != qp.rung) complete_send(qp, parse_send(qp, qp.completed), FLUSHED);
    if (qp.receive_count && now() >= qp.resume_at) {
        for (uint16_t posted = posted_receives(qp); posted; posted--) complete_receive(qp, {}, FLUSHED);
        if (qp.record.on_gpu) qp.resume_at = now() + FLUSH_PERIOD;
    }
    return qp.completed + qp.received != before;
}

// Does one round of the queue's work, and says whether anything moved.
bool advance(QueuePair& qp) {
    if (qp.state == ERROR) return flush(qp);
    if (qp.state != RTS || qp.completed == qp.rung || now() < qp.resume_at) return false;
    uint32_t peer = qp.attributes.dest_qp_num / NUMBERS_PER_STATION;
    if (qp.awaited) {
        // A slow or stopped process would still have a working card, so only a dead one counts as silent.
        if (is_listening(peer)) qp.resume_at = now() + ack_timeout(qp);
        else qp.awaited = 0, qp.timeouts++;
        return false;
    }
    Work oldest = parse_send(qp, qp.completed);
    if (!oldest.fault && qp.attributes.timeout && qp.timeouts > qp.attributes.retry_cnt) oldest.fault = RETRIES;
    if (stays_local(oldest)) {
        if (oldest.fault) give_up(qp, oldest, oldest.fault);
        else complete_send(qp, oldest, OK);
        return true;
    }
    if (!link_is_up(qp)) return lose_request(qp), false;
    bool retrying = qp.refusals || qp.timeouts;
    if (peer == station()) {
        take_answer(answer(build_request(qp, LOCAL_PAYLOAD)));
    } else {
        transmit(peer, build_request(qp, DATAGRAM_PAYLOAD));
        qp.resume_at = now() + ack_timeout(qp);
    }
    return !retrying || !(qp.refusals || qp.timeouts);
}

}  // namespace card
