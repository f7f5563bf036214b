// What the core checks of a post's peer, before the post reaches a backend.
#pragma once

#include <gpunetio/rdma/backend.cuh>
#include <gpunetio/rdma/remote.cuh>

namespace gpunetio::rdma::detail {

class Checks : public gpunetio::detail::Checks {
public:
    using gpunetio::detail::Checks::Checks;

    template <class List>
    GPUNETIO_DEVICE bool pass(List list) {
        return gpunetio::detail::Checks::pass([&] {
            require_zero(!peer_, GPUNETIO_CAUSE_UNCONNECTED);
            list();
        });
    }

    GPUNETIO_DEVICE Target remote(const Remote& remote, uint64_t bytes) {
        const gpunetio_remote& raw = remote.raw;
        Target target = resolve(remote);
        require(gpunetio::detail::fits(raw.offset, bytes, raw.bytes), GPUNETIO_CAUSE_REMOTE_RANGE, raw.offset, bytes,
                raw.bytes);
        return target;
    }

    // The same bytes at both ends are harmless.
    GPUNETIO_DEVICE void require_apart(const Remote& remote, Local local, uint64_t bytes) {
        const uint64_t alias = remote.raw.alias + remote.raw.offset;
        const uint64_t distance = alias < local.address ? local.address - alias : alias - local.address;
        require((distance >= bytes) | !distance | !remote.raw.alias, GPUNETIO_CAUSE_OVERLAP, bytes, distance);
    }

    GPUNETIO_DEVICE Target atomic_word(const Remote& word) {
        Target target = remote(word, sizeof(uint64_t));
        require(target.address % sizeof(uint64_t) == 0, GPUNETIO_CAUSE_MISALIGNED, word.raw.offset);
        return target;
    }

    GPUNETIO_DEVICE Target signal(const RemoteSignal& signal) {
        const gpunetio_remote& raw = signal.words.raw;
        Target target = resolve(signal.words);
        require(signal.size() > 0, GPUNETIO_CAUSE_SIGNAL_RANGE, raw.offset / sizeof(uint64_t),
                raw.bytes / sizeof(uint64_t));
        return target;
    }

private:
    GPUNETIO_DEVICE Target resolve(const Remote& remote) {
        const gpunetio_remote& raw = remote.raw;
        require_own(raw.device);
        require_zero(raw.peer ^ peer_, GPUNETIO_CAUSE_WRONG_PEER);
        require_zero(~raw.routed >> slot_ & 1, GPUNETIO_CAUSE_NO_ROUTE);
        return {pick(raw.routes[0].base, raw.routes[1].base, raw.routes[2].base) + raw.offset,
                pick(raw.routes[0].key, raw.routes[1].key, raw.routes[2].key), remote.ptr<char>()};
    }
};

}  // namespace gpunetio::rdma::detail
