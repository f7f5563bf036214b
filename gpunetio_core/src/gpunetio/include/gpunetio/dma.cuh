// The dma family: what a kernel includes. docs/dma.md says what each call promises.
#pragma once

#include <gpunetio/dma/backend.cuh>

// Written for each compile: the backends' headers, and detail::Backends, their list.
#include <gpunetio/generated/dma.cuh>

namespace gpunetio::dma {

struct File {
    static constexpr const char* kHandleName = "dma::File";
    gpunetio_file raw = {};

    // As it was at the launch, or when its table was made.
    GPUNETIO_DEVICE uint64_t size() const { return raw.bytes; }
    GPUNETIO_DEVICE explicit operator bool() const { return raw.device != 0; }
};

namespace detail {

class Checks : public gpunetio::detail::Checks {
public:
    using gpunetio::detail::Checks::Checks;

    GPUNETIO_DEVICE void require_apart(Local one, Local other, uint64_t bytes) {
        uint64_t distance = one.address < other.address ? other.address - one.address : one.address - other.address;
        require(distance >= bytes, GPUNETIO_CAUSE_OVERLAP, bytes, distance);
    }

    // Where the file ends is the operating system's to say, since it may change.
    GPUNETIO_DEVICE Place place(const File& file, uint64_t offset, uint64_t bytes) {
        constexpr uint64_t kLargestFile = ~uint64_t(0) >> 1;
        require_own(file.raw.device);
        require(gpunetio::detail::fits(offset, bytes, kLargestFile), GPUNETIO_CAUSE_FILE_RANGE, offset, bytes);
        return {offset, file.raw.key};
    }
};

}  // namespace detail

// Posts run in any order; a ticket covers all before it. ring, test, wait, flush and status are in core/queue.cuh.
struct Queue : gpunetio::detail::Queue<detail::Backends, detail::Checks> {
    static constexpr const char* kHandleName = "dma::Queue";

    GPUNETIO_DEVICE Ticket copy(Buffer dst, Buffer src, size_t bytes, Post when = Post::now, Site site = Site::here()) const {
        GPUNETIO_CHECKED(post(raw, Scope::thread, {GPUNETIO_CHECK_DMA, check::at(src, bytes), check::at(dst, bytes), bytes},
                              [&] { return copy(dst, src, bytes, when, site); }))
        return post(GPUNETIO_CALL_COPY, {site, bytes}, [&](auto* backend, Control control, detail::Checks& checks) {
            Local to, from;
            const bool sound = checks.pass([&] {
                to = checks.local(dst, bytes);
                from = checks.local(src, bytes);
                checks.require_apart(to, from, bytes);
            });
            return sound ? backend->copy(control, to, from, bytes, when) : Ticket::refused();
        });
    }

    // Every thread of the scope calls it with the same arguments. It is one post, and releases all their writes.
    GPUNETIO_DEVICE Ticket copy(Scope scope, Buffer dst, Buffer src, size_t bytes, Post when = Post::now, Site site = Site::here()) const {
        GPUNETIO_CHECKED(post(raw, scope, {GPUNETIO_CHECK_DMA, check::at(src, bytes), check::at(dst, bytes), bytes},
                              [&] { return copy(scope, dst, src, bytes, when, site); }))
        return post(GPUNETIO_CALL_COPY, {site, bytes, scope}, [&](auto* backend, Control control, detail::Checks& checks) {
            Group group(scope);
            group.expect_all([&] { return control.has_failed(); }, raw.state, dst, src, bytes);
            Local to, from;
            const bool sound = checks.pass([&] {
                to = checks.local(dst, bytes);
                from = checks.local(src, bytes);
                checks.require_apart(to, from, bytes);
            });
            if (!group.all(sound)) return Ticket::refused();
            if constexpr (detail::offers<detail::has_copy_together, decltype(backend)>)
                return backend->copy_together(control, group, to, from, bytes, when);
            else
                return by_leader(group, [&] { return backend->copy(control, to, from, bytes, when); });
        });
    }

    GPUNETIO_DEVICE Ticket read(Buffer dst, File file, uint64_t offset, size_t bytes, Post when = Post::now, Site site = Site::here()) const {
        GPUNETIO_CHECKED(post(raw, Scope::thread, {GPUNETIO_CHECK_DMA, 0, check::at(dst, bytes), bytes},
                              [&] { return read(dst, file, offset, bytes, when, site); }))
        return post(GPUNETIO_CALL_READ, {site, bytes}, [&](auto* backend, Control control, detail::Checks& checks) {
            if constexpr (detail::offers<detail::has_read, decltype(backend)>) {
                Local to;
                Place from;
                const bool sound = checks.pass([&] {
                    to = checks.local(dst, bytes);
                    from = checks.place(file, offset, bytes);
                    checks.require(file.raw.readable, GPUNETIO_CAUSE_NOT_READABLE);
                });
                if (sound) return backend->read(control, to, from, bytes, when);
            } else {
                control.refuse(GPUNETIO_CAUSE_UNSUPPORTED);
            }
            return Ticket::refused();
        });
    }

    GPUNETIO_DEVICE Ticket write(File file, uint64_t offset, Buffer src, size_t bytes, Post when = Post::now, Site site = Site::here()) const {
        GPUNETIO_CHECKED(post(raw, Scope::thread, {GPUNETIO_CHECK_DMA, check::at(src, bytes), 0, bytes},
                              [&] { return write(file, offset, src, bytes, when, site); }))
        return post(GPUNETIO_CALL_WRITE, {site, bytes}, [&](auto* backend, Control control, detail::Checks& checks) {
            if constexpr (detail::offers<detail::has_write, decltype(backend)>) {
                Place to;
                Local from;
                const bool sound = checks.pass([&] {
                    to = checks.place(file, offset, bytes);
                    from = checks.local(src, bytes);
                    checks.require(file.raw.writable, GPUNETIO_CAUSE_NOT_WRITABLE);
                });
                if (sound) return backend->write(control, to, from, bytes, when);
            } else {
                control.refuse(GPUNETIO_CAUSE_UNSUPPORTED);
            }
            return Ticket::refused();
        });
    }
};

}  // namespace gpunetio::dma
