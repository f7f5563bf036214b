// Sends and receives, which take no turn among the collectives.
//
// A receiver posts a request with its tag. The sender that has that tag grants it, and streams the bytes through two
// slots that the pair has for each direction. One block serves all of a launch's transfers by turns and waits for none
// of them alone, so a ring cannot deadlock. A send that finds no request shows its tag in an offer, for probe().
// A long chunk is cut into a stripe for each NIC.
#pragma once

#include <gpunetio/team/moving.cuh>
#include <gpunetio/team/waiting.cuh>

namespace gpunetio::teams::transfers {

enum class Phase : uint8_t { unmatched, requested, streaming, ending, over };

struct Progress {
    gpunetio_team_transfer given;
    uint64_t chunks, done;
    uint32_t request;  // the number that names a receive to its sender; for a send, whether it has made an offer
    uint16_t place;
    uint8_t note;  // which of the pair's holds that request or offer
    Phase phase;
    Fault fault;  // a disagreement still takes one empty chunk, so that both ends go on in step
};

// Each member has two slots that this rank sends from. Across hosts it then has two that it receives into.
GPUNETIO_DEVICE uint64_t slot(unsigned index, uint64_t chunk) {
    const gpunetio_team_layout& layout = context().layout;
    return layout.first_pair_slot + (2 * index + chunk % 2) * layout.pair_slot_bytes;
}

GPUNETIO_DEVICE uint64_t signature(const gpunetio_team_transfer& given) { return given.fault ? 0 : sign(given.bytes, 0, given.shape); }

GPUNETIO_DEVICE void begin_streaming(Progress& one, uint64_t theirs) {
    if (one.given.fault) one.fault = Fault::own(one.given.fault);
    else if (!agree(signature(one.given), theirs)) one.fault = Fault::of(theirs ? GPUNETIO_TEAM_FAULT_DIFFERS : GPUNETIO_TEAM_FAULT_REFUSED, one.given.rank);
    if (one.fault) one.given.bytes = 0;
    one.chunks = one.given.bytes ? divide_up<uint64_t>(one.given.bytes, context().layout.pair_slot_bytes) : 1;
    one.phase = Phase::streaming;
}

GPUNETIO_DEVICE void post_offer(Progress& one) {
    uint64_t* const open = &context().link(one.place).open_offers;
    const unsigned note = __ffs(~unsigned(platform::load<platform::gpu>(open))) - 1;
    if (note >= GPUNETIO_TEAM_REQUESTS || platform::fetch_or(open, uint64_t(1) << note) >> note & 1) return;
    platform::fence<platform::system>();  // the word's last holder has cleared it
    one.request = 1, one.note = uint8_t(note);
    write_word(one.place, GPUNETIO_TEAM_WORD_OFFERS + note, one.given.tag + uint64_t(1), kTransferTicket);
}

GPUNETIO_DEVICE void withdraw_offer(const Progress& one) {
    if (!one.request) return;
    write_word(one.place, GPUNETIO_TEAM_WORD_OFFERS + one.note, 0, kTransferTicket);
    platform::fence<platform::system>();  // before the word's next holder writes it, and before the grant
    platform::keep_bits(&context().link(one.place).open_offers, ~(uint64_t(1) << one.note));
}

GPUNETIO_DEVICE void find_request(Progress& one) {
    using namespace platform;
    gpunetio_team_link& link = context().link(one.place);
    if (load<gpu>(&link.sending) || compare_exchange(&link.sending, uint64_t(0), uint64_t(1))) return;
    fence<gpu>();  // the last holder's counts
#pragma unroll 1
    for (unsigned note = 0; note < GPUNETIO_TEAM_REQUESTS; ++note) {
        const Note request = read_note(one.place, GPUNETIO_TEAM_WORD_REQUESTS + 4 * note, 0);
        const uint32_t number = uint32_t(request.first >> 32);
        if (!request.is_whole || uint32_t(request.first) != one.given.tag || load<gpu>(&link.served[note]) == number) continue;
        store<gpu>(&link.served[note], number);
        withdraw_offer(one);
        write_note(one.place, GPUNETIO_TEAM_WORD_GRANT, 0, number, signature(one.given), kTransferTicket);
        return begin_streaming(one, request.second);
    }
    store<gpu>(&link.sending, uint64_t(0));
}

GPUNETIO_DEVICE void post_request(Progress& one) {
    gpunetio_team_link& link = context().link(one.place);
    const unsigned note = __ffs(~unsigned(platform::load<platform::gpu>(&link.open_requests))) - 1;
    if (note >= GPUNETIO_TEAM_REQUESTS || platform::fetch_or(&link.open_requests, uint64_t(1) << note) >> note & 1) return;
    one.request = uint32_t(platform::fetch_add(&link.requests, 1) % 0xffffffff) + 1, one.note = uint8_t(note), one.phase = Phase::requested;
    write_note(one.place, GPUNETIO_TEAM_WORD_REQUESTS + 4 * note, 0, uint64_t(one.request) << 32 | one.given.tag, signature(one.given), kTransferTicket);
}

GPUNETIO_DEVICE uint64_t next_bytes(const Progress& one) {
    const uint64_t most = context().layout.pair_slot_bytes;
    return least(most, detail::remaining(one.done * most, one.given.bytes));
}

GPUNETIO_DEVICE unsigned stripes_of_next(const Progress& one) {
    constexpr uint64_t kShortestStriped = 32 << 10;  // below it, a second post costs more than the wire saves
    return next_bytes(one) >= kShortestStriped ? context().nics_to(one.place) : 1;
}

// The first NIC's stripe is left for the control word that follows to start.
GPUNETIO_DEVICE void put_stripes(const Progress& one, uint64_t chunk) {
    const Context& c = context();
    const uint64_t to = slot(c.layout.count + c.layout.place, chunk), from = slot(one.place, chunk);
    uint64_t end = next_bytes(one);
#pragma unroll 1
    for (unsigned nic = stripes_of_next(one) - 1; nic; --nic) {
        const uint64_t begin = unsigned(end) / (nic + 1) * nic / kGrain * kGrain;
        network::put(one.place, nic, to + begin, from + begin, end - begin);
        network::set_copy(one.place, nic, GPUNETIO_TEAM_NIC_SENT, chunk + 1);
        end = begin;
    }
    network::put(one.place, 0, to, from, end);
}

// By one thread. True if a chunk can move now, and then `copy` is that chunk.
GPUNETIO_DEVICE bool find_chunk(Progress& one, Transfer& copy) {
    using namespace platform;
    const Context& c = context();
    gpunetio_team_link& link = c.link(one.place);
    if (one.phase == Phase::unmatched) one.given.is_send ? find_request(one) : post_request(one);
    if (one.phase == Phase::unmatched && one.given.is_send && !one.request && wait_state().is_due) post_offer(one);
    if (one.phase == Phase::requested)
        if (const Note grant = read_note(one.place, GPUNETIO_TEAM_WORD_GRANT, 0); grant.is_whole && grant.first == one.request)
            c.release(), begin_streaming(one, grant.second);  // acquires the count that the last receive left
    if (one.phase == Phase::ending) {
        if (one.given.is_send ? read_word(one.place, GPUNETIO_TEAM_WORD_TAKEN) != load<gpu>(&link.sent) : !is_delivered(one.place, kTransferTicket))
            return false;
        fence<gpu>();  // the counts come before the lock
        if (one.given.is_send) store<gpu>(&link.sending, uint64_t(0));
        one.phase = Phase::over;
    }
    if (one.phase != Phase::streaming) return false;
    const uint64_t address = one.given.address + one.done * c.layout.pair_slot_bytes;
    const uint64_t chunk = load<gpu>(one.given.is_send ? &link.sent : &link.taken);
    if (one.given.is_send) {
        copy = {c.layout.staging + slot(one.place, chunk), address, next_bytes(one)};
        if (chunk - read_word(one.place, GPUNETIO_TEAM_WORD_TAKEN) >= 2) return false;
    } else {
        const bool is_near = c.is_near(one.place);
        copy = {address, is_near ? c.route(one.place).staging + slot(c.layout.place, chunk) : c.layout.staging + slot(c.layout.count + one.place, chunk), next_bytes(one)};
        if (read_word(one.place, GPUNETIO_TEAM_WORD_SENT) <= chunk) return false;
#pragma unroll 1
        for (unsigned nic = 1; nic < stripes_of_next(one); ++nic)
            if (read_word(one.place, nic_word(nic, GPUNETIO_TEAM_NIC_SENT)) <= chunk) return false;
        if (!is_near) network::acquire();
    }
    c.acquire();
    return true;
}

// By one thread, once the block has copied that chunk.
GPUNETIO_DEVICE void pass_on(Progress& one) {
    const Context& c = context();
    gpunetio_team_link& link = c.link(one.place);
    const uint64_t chunk = platform::fetch_add(one.given.is_send ? &link.sent : &link.taken, 1);
    if (one.given.is_send && !c.is_near(one.place)) put_stripes(one, chunk);
    c.release();  // the copy, and this rank's count
    write_word(one.place, one.given.is_send ? GPUNETIO_TEAM_WORD_SENT : GPUNETIO_TEAM_WORD_TAKEN, chunk + 1, kTransferTicket);
    if (++one.done < one.chunks) return;
    one.phase = Phase::ending;
    if (!one.given.is_send) platform::keep_bits(&link.open_requests, ~(uint64_t(1) << one.note));
}

// A transfer that is given up would leave the later ones matched wrongly, so it ends all between the two ranks.
GPUNETIO_DEVICE Fault find_fault(const Progress& one) {
    gpunetio_team_link& link = context().link(one.place);
    Fault fault = check_link(one.place);
    if (!fault) fault = check_link(context().layout.place);  // this rank may have closed a subteam
    if (!fault && (platform::load<platform::gpu>(&link.is_broken) || read_word(one.place, GPUNETIO_TEAM_WORD_BROKEN)))
        fault = Fault::at(GPUNETIO_TEAM_FAULT_MISSED, one.place);
    return fault || !is_late(one.place) ? fault : Fault::at(GPUNETIO_TEAM_FAULT_LATE, one.place);
}

GPUNETIO_DEVICE void give_up(Progress& one, Fault fault) {
    const Context& c = context();
    if (!one.fault && !(one.phase == Phase::ending && !one.given.is_send)) one.fault = fault;  // that one has its bytes
    one.phase = Phase::over;
    platform::store<platform::gpu>(&c.link(one.place).is_broken, uint64_t(1));
    if (!fault.is_departure()) write_word(one.place, GPUNETIO_TEAM_WORD_BROKEN, 1, kTransferTicket);
}

// By one thread. A fault counts only if a look after it finds nothing new: the peer may have finished, and then left.
inline GPUNETIO_OUTLINED bool advance(Progress* all, unsigned index, bool is_idle, Transfer& copy, bool& has_moved) {
    Progress& one = all[index];
    if (one.phase == Phase::over || (one.given.after && all[one.given.after - 1].phase != Phase::over)) return false;
    const Phase before = one.phase;
    const Fault fault = is_idle || before == Phase::unmatched ? find_fault(one) : Fault{};
    const bool has_chunk = !(fault && before == Phase::unmatched) && find_chunk(one, copy);
    if (fault && !has_chunk && one.phase == before) give_up(one, fault);
    has_moved |= has_chunk || one.phase != before;
    return has_chunk;
}

GPUNETIO_DEVICE void prepare(Progress& one) {
    const Context& c = context();
    const unsigned place = c.place_of(one.given.rank);
    one.place = uint16_t(place), one.done = 0, one.request = 0, one.fault = {};
    if (one.given.rank >= c.team.size) one.fault = Fault::own(GPUNETIO_TEAM_FAULT_NO_SUCH_RANK);
    else if (place == c.layout.count) one.fault = Fault::of(GPUNETIO_TEAM_FAULT_NOT_MEMBER, one.given.rank);
    else if (!GPUNETIO_TEAM_NETWORK && !c.route(place).words) one.fault = Fault::own(GPUNETIO_TEAM_FAULT_STALE_KERNEL);
    one.phase = one.fault ? Phase::over : Phase::unmatched;
}

GPUNETIO_DEVICE Awaited awaited(const gpunetio_team_transfer& given) {
    return {given.is_send ? GPUNETIO_CALL_TEAM_SEND : GPUNETIO_CALL_TEAM_RECV, given.tag, 0, given.bytes};
}

// For the leader: the first that is not over, or else the last.
GPUNETIO_DEVICE Awaited first_open(const Progress* all, unsigned count) {
    if (!recorder::kIsOn || !leads_block() || !count) return {};
    while (--count && all->phase == Phase::over) ++all;
    return awaited(all->given);
}

// By the whole block, after a barrier that follows the loading of the context and of each `given`.
inline GPUNETIO_OUTLINED Status run(Progress* all, unsigned count) {
    __shared__ Transfer copy;
    each_index(count, [&](unsigned index) { prepare(all[index]); });
    __syncthreads();
    const uint64_t start = platform::now_ns();
    begin_wait(first_open(all, count));
    for (bool is_idle = false, is_over = false; !is_over;) {
        bool has_moved = false;
        is_over = true;
#pragma unroll 1
        for (unsigned index = 0; index < count; ++index) {
            if (__syncthreads_or(leads_block() && advance(all, index, is_idle, copy, has_moved))) {
                copy_ranges(1, [](unsigned) { return copy; });
                if (leads_block()) pass_on(all[index]);
            }
            is_over &= !leads_block() || all[index].phase == Phase::over;
        }
        is_over = __syncthreads_and(is_over), is_idle = !__syncthreads_or(has_moved);
        if (is_idle && !is_over) pass_time();
        else if (!context().has_explicit_timeout) end_wait(), begin_wait(first_open(all, count));
    }
    end_wait();
    const Context& c = context();
    Fault worst = {};
    unsigned failed = 0;
#pragma unroll 1
    for (unsigned index = 0; index < count; ++index) {
        const Progress& one = all[index];
        if (!one.given.is_send && one.fault.spoils_result()) fill_with_nan(one.given.address, one.given.bytes, one.given.nan);
        if (one.fault.packed > worst.packed) worst = one.fault, failed = index;
        if (recorder::kIsOn && c.layout.is_traced && leads_block())
            recorder::trace_call(c.team.state, stamped(awaited(one.given).call), c.line, start, uint64_t(one.given.rank) << 32 | one.given.tag, one.given.bytes, one.fault.status());
    }
    if (worst && leads_block()) report(GPUNETIO_TEAM_TRANSFER, awaited(all[failed].given), worst);
    __syncthreads();
    return worst.status();
}

}  // namespace gpunetio::teams::transfers
