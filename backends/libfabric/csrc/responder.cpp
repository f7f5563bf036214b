// Executes the peer's requests. Each function returns 0, or the failure that the peer's queue is to report.
#include <algorithm>

#include "queue.hpp"

namespace gpunetio::ofi {

uint32_t Queue::execute(const Message& request, Message& answer) {
    const Header& header = request.header;
    if (header.kind == Kind::look_up) return grant(header.region, answer);
    if (header.kind == Kind::send) return deliver(request);
    if (header.kind == Kind::scatter || header.kind == Kind::gather) return serve_bundle(request, answer);

    const Region* region = domain.find(header.region);
    if (!region) return GPUNETIO_OFI_REMOTE_CLOSED;
    const uint32_t right = header.kind == Kind::read ? GPUNETIO_OFI_PEER_READS : GPUNETIO_OFI_PEER_WRITES;
    if (!(region->rights & right) || !region->holds(header.offset, header.bytes)) return GPUNETIO_OFI_REMOTE_DENIED;
    switch (header.kind) {
    case Kind::write:
        if (header.bytes != header.payload_bytes) return GPUNETIO_OFI_GARBLED;
        return region->store(header.offset, request.payload, header.bytes) ? 0 : GPUNETIO_OFI_COPY;
    case Kind::read:
        if (header.bytes > kPayloadBytes) return GPUNETIO_OFI_GARBLED;
        answer.header.kind = Kind::data;
        answer.header.payload_bytes = uint32_t(header.bytes);
        return region->load(answer.payload, header.offset, header.bytes) ? 0 : GPUNETIO_OFI_COPY;
    case Kind::signal:
    case Kind::fetch_add:
    case Kind::compare_swap:
        return apply_atomic(header, *region, answer);
    default:
        return GPUNETIO_OFI_GARBLED;
    }
}

uint32_t Queue::grant(uint64_t number, Message& answer) {
    const Region* region = domain.find(number);
    if (!region) return GPUNETIO_OFI_REMOTE_CLOSED;
    if (!(region->rights & (GPUNETIO_OFI_PEER_READS | GPUNETIO_OFI_PEER_WRITES))) return GPUNETIO_OFI_REMOTE_DENIED;
    Grant given{0, 0, region->bytes, link.tray_key(), region->rights, region->direct, region->copier != nullptr};
    if (region->direct) {
        fid_mr* registration = link.registration(number, *region);
        if (!registration) return GPUNETIO_OFI_REGISTRATION;
        given.key = fi_mr_key(registration);
        given.base = domain.provider.base(region->start);
        granted_.insert(number);
    }
    answer.header.kind = Kind::grant;
    answer.header.payload_bytes = sizeof given;
    memcpy(answer.payload, &given, sizeof given);
    return 0;
}

uint32_t Queue::apply_atomic(const Header& request, const Region& region, Message& answer) {
    auto* word = reinterpret_cast<uint64_t*>(region.start + request.offset);
    if (request.bytes != sizeof *word || reinterpret_cast<uintptr_t>(word) % sizeof *word)
        return GPUNETIO_OFI_REMOTE_DENIED;
    const bool swaps = request.kind == Kind::compare_swap;
    uint64_t old = request.expected;
    if (region.copier) {  // atomic among this device's queues, which all share this thread
        if (!region.load(&old, request.offset, sizeof old)) return GPUNETIO_OFI_COPY;
        const uint64_t next = !swaps ? old + request.value : old == request.expected ? request.value : old;
        if (next != old && !region.store(request.offset, &next, sizeof next)) return GPUNETIO_OFI_COPY;
    } else if (swaps) {
        __atomic_compare_exchange_n(word, &old, request.value, false, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST);
    } else {
        old = __atomic_fetch_add(word, request.value, __ATOMIC_SEQ_CST);  // releases the puts before a signal
    }
    if (request.kind == Kind::signal) return 0;
    answer.header.kind = Kind::data;
    answer.header.payload_bytes = sizeof old;
    memcpy(answer.payload, &old, sizeof old);
    return 0;
}

uint32_t Queue::deliver(const Message& request) {
    const Header& header = request.header;
    if (delivered_ == mine_.receives || header.offset > header.bytes || header.payload_bytes > header.bytes - header.offset)
        return GPUNETIO_OFI_GARBLED;
    if (has_failed()) return GPUNETIO_OFI_PEER_FAILED;  // its kernels were told that their receives are over

    gpunetio_ofi_receive& receive = receives_[(first_index_ + delivered_) & (depth_ - 1)];
    if (header.bytes > receive.capacity) return fail(GPUNETIO_OFI_RECEIVE_TOO_SHORT), GPUNETIO_OFI_SEND_TOO_LONG;
    const uint64_t distance = std::max(header.value, receive.local) - std::min(header.value, receive.local);
    if (peer_is_here && distance && distance < header.bytes) return fail(GPUNETIO_OFI_OVERLAP), GPUNETIO_OFI_OVERLAP;
    const Region* region = domain.find(receive.local_region);
    uint32_t failure = 0;
    if (!region || !region->holds(region->offset_of(receive.local), header.bytes)) failure = GPUNETIO_OFI_LOCAL_CLOSED;
    else if (!(region->rights & GPUNETIO_OFI_WRITABLE)) failure = GPUNETIO_OFI_LOCAL_READ_ONLY;
    else if (!region->store(region->offset_of(receive.local) + header.offset, request.payload, header.payload_bytes))
        failure = GPUNETIO_OFI_COPY;
    if (failure) return fail(failure), GPUNETIO_OFI_PEER_FAILED;

    gpunetio_report_progress(report_);  // a receive is a post too, for whoever waits for room
    if (header.offset + header.payload_bytes == header.bytes) {
        receive.length = header.bytes;
        // Releases the message and its length to kernels.
        __atomic_store_n(&progress_->receives, first_index_ + ++delivered_, __ATOMIC_RELEASE);
    }
    return 0;
}

}  // namespace gpunetio::ofi
