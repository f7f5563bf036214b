// Launches on the cpu executor's streams, which live in the core's other extension.
#include <cerrno>
#include <cstring>

#include "../native.h"
#include "target.hpp"

namespace gpunetio::launch {
namespace {

gpunetio_cpu_stream* stream_at(void* handle) { return static_cast<gpunetio_cpu_stream*>(handle); }

class Cpu : public Target {
public:
    explicit Cpu(const char* library)
        : launch_(GPUNETIO_FIND(library, gpunetio_cpu_launch)),
          follow_(GPUNETIO_FIND(library, gpunetio_cpu_follow)),
          last_(GPUNETIO_FIND(library, gpunetio_cpu_last)),
          wait_(GPUNETIO_FIND(library, gpunetio_cpu_wait)),
          end_of_(GPUNETIO_FIND(library, gpunetio_cpu_end_of)),
          follow_end_(GPUNETIO_FIND(library, gpunetio_cpu_follow_end)),
          release_end_(GPUNETIO_FIND(library, gpunetio_cpu_end_release)),
          kill_(GPUNETIO_FIND(library, gpunetio_cpu_kill)),
          take_error_(GPUNETIO_FIND(library, gpunetio_cpu_take_error)),
          is_writable_(GPUNETIO_FIND(library, gpunetio_is_writable)) {}

    Started start(const Request& request, Event& event) override {
        Started started{0, false, request.stream, reinterpret_cast<uint64_t>(request.stream)};
        for (unsigned i = 0; i < request.caller_count && !started.error; ++i)
            started.error = join(request.stream, last_in(request.callers[i]));
        if (started.error) return started;
        // Even a mark takes a number of its own, so that it takes no kernel's error.
        event = {request.stream, launch_(stream_at(request.stream), request.function, request.shape.sizes,
                                         request.parameters, request.parameter_bytes, request.seed)};
        if (!event.number) started.error = errno;
        return started;
    }

    int wait(Event event, uint64_t timeout_ns, uint64_t) override {
        return wait_(stream_at(event.handle), event.number, timeout_ns) ? 0 : kNotReady;
    }

    int join(void* stream, Event event) override { return follow_(stream_at(stream), stream_at(event.handle), event.number); }

    bool is_busy(void* stream) override {
        const Event last = last_in(stream);
        if (wait(last, 0, 0) == kNotReady) return true;
        if (const Follow follow = end_of(last)) follow(nullptr);  // the caller would have waited for it otherwise
        return false;
    }

    Follow end_of(Event event) override {
        gpunetio_cpu_end* const made = end_of_(stream_at(event.handle), event.number);
        if (!made) return {};
        return [end = std::shared_ptr<gpunetio_cpu_end>(made, release_end_), follow = follow_end_](void* stream) {
            return follow(stream_at(stream), end.get());
        };
    }

    std::string fault(Event event, int) override {
        char text[8192];
        return {text, take_error_(stream_at(event.handle), event.number, text, sizeof text)};
    }

    std::string describe(int error) override { return std::string(strerror(error)) + ". Raise ulimit -u"; }

    void kill(Event event) override { kill_(stream_at(event.handle), event.number); }

    bool is_writable(uint64_t address) override { return is_writable_(address); }

private:
    Event last_in(void* stream) const { return {stream, last_(stream_at(stream))}; }

    decltype(&gpunetio_cpu_launch) launch_;
    decltype(&gpunetio_cpu_follow) follow_;
    decltype(&gpunetio_cpu_last) last_;
    decltype(&gpunetio_cpu_wait) wait_;
    decltype(&gpunetio_cpu_end_of) end_of_;
    decltype(&gpunetio_cpu_follow_end) follow_end_;
    decltype(&gpunetio_cpu_end_release) release_end_;
    decltype(&gpunetio_cpu_kill) kill_;
    decltype(&gpunetio_cpu_take_error) take_error_;
    decltype(&gpunetio_is_writable) is_writable_;
};

}  // namespace

std::unique_ptr<Target> cpu_target(const char* library) { return std::make_unique<Cpu>(library); }

}  // namespace gpunetio::launch
