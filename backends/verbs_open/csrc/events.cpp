// The thread that reads a NIC's asynchronous events. It is native because closing a QP waits for it, and a Python
// thread may itself be closing one, in a finaliser.
#include <gpunetio/host.h>
#include <gpunetio_verbs_open/verbs/abi.h>
#include <poll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <mutex>
#include <unordered_map>

#include "native.h"
#include "start_thread.hpp"

struct gpunetio_events {
    static constexpr short kBroken = POLLHUP | POLLERR | POLLNVAL;

    ibv_context* context;
    int (*get)(ibv_context*, ibv_async_event*);
    void (*acknowledge)(ibv_async_event*);
    int wake = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    std::atomic<int> channel = -1;
    std::atomic<bool> stopping = false;
    std::mutex mutex;  // so that no event fails a queue after it has been forgotten
    std::unordered_map<uint64_t, gpunetio_report*> reports;  // by QP
    std::thread thread;

    ~gpunetio_events() {
        if (wake >= 0) close(wake);
    }

    void listen() {
        for (eventfd_t wakes; eventfd_read(wake, &wakes), !stopping;) {
            pollfd watched[] = {{wake, POLLIN, 0}, {context->async_fd, POLLIN, 0}, {channel, POLLIN, 0}};
            if (poll(watched, 3, -1) < 0) continue;
            if (watched[2].revents && !read_channel() && watched[2].revents & kBroken) channel = -1;
            ibv_async_event event;
            if (!get(context, &event)) {
                handle(event.event_type, reinterpret_cast<uint64_t>(event.element.qp));
                acknowledge(&event);  // destroying its QP waits for this
            } else if (watched[1].revents & kBroken) {
                return;
            }
        }
    }

    // A DEVX QP's events come as the NIC wrote them, after our cookie.
    bool read_channel() {
        constexpr uint8_t kInvalidRequest = 0x10, kAccessError = 0x11;
        struct {
            uint64_t cookie;
            uint8_t unused, type, rest[62];
        } event;
        if (read(channel, &event, sizeof event) != sizeof event) return false;
        handle(event.type == kInvalidRequest || event.type == kAccessError ? IBV_EVENT_QP_ACCESS_ERR : IBV_EVENT_QP_FATAL,
               event.cookie);
        return true;
    }

    void handle(int type, uint64_t of_qp) {
        const bool is_refusal = type == IBV_EVENT_QP_REQ_ERR || type == IBV_EVENT_QP_ACCESS_ERR;
        const bool is_of_one_qp = is_refusal || type == IBV_EVENT_QP_FATAL;
        std::lock_guard lock(mutex);
        for (auto [qp, report] : reports)
            if (type == IBV_EVENT_DEVICE_FATAL || (is_of_one_qp && qp == of_qp))
                gpunetio_report_failure(report, GPUNETIO_CAUSE_BACKEND,
                                        is_refusal ? GPUNETIO_MLX5_PEER_REFUSED : GPUNETIO_MLX5_NIC_FAILED);
    }
};

gpunetio_events* gpunetio_events_start(uint64_t context, uint64_t get, uint64_t acknowledge) try {
    std::unique_ptr<gpunetio_events> events(new gpunetio_events{reinterpret_cast<ibv_context*>(context),
                                                                reinterpret_cast<decltype(gpunetio_events::get)>(get),
                                                                reinterpret_cast<decltype(gpunetio_events::acknowledge)>(acknowledge)});
    if (events->wake < 0) return nullptr;
    events->thread = gpunetio::start_thread("gpunetio-events", [self = events.get()] { self->listen(); });
    return events.release();
} catch (const std::exception&) {
    errno = EAGAIN;
    return nullptr;
}

void gpunetio_events_stop(gpunetio_events* events) {
    events->stopping = true;
    eventfd_write(events->wake, 1);
    events->thread.join();
    delete events;
}

void gpunetio_events_add_channel(gpunetio_events* events, int fd) {
    events->channel = fd;
    eventfd_write(events->wake, 1);
}

int gpunetio_events_watch(gpunetio_events* events, uint64_t qp, uint64_t report) try {
    std::lock_guard lock(events->mutex);
    if (report) events->reports[qp] = reinterpret_cast<gpunetio_report*>(report);
    else events->reports.erase(qp);
    return 0;
} catch (const std::bad_alloc&) {
    return ENOMEM;
}
