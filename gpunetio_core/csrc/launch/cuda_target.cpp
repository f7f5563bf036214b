// Launches through the CUDA driver, which is found at run time: building needs neither it nor its headers.
#include <time.h>

#include <algorithm>

#include "target.hpp"

extern "C" {
int cuCtxGetCurrent(void** context);
int cuCtxPushCurrent_v2(void* context);
int cuCtxPopCurrent_v2(void** context);
int cuThreadExchangeStreamCaptureMode(int* mode);
int cuStreamIsCapturing(void* stream, int* status);
int cuStreamGetId(void* stream, unsigned long long* id);
int cuStreamQuery(void* stream);
int cuStreamWaitEvent(void* stream, void* event, unsigned flags);
int cuEventCreate(void** event, unsigned flags);
int cuEventRecord(void* event, void* stream);
int cuEventQuery(void* event);
int cuLaunchKernel(void* function, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned shared_mem,
                   void* stream, void** parameters, void** extra);
int cuLaunchCooperativeKernel(void* function, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                              unsigned shared_mem, void* stream, void** parameters);
int cuLaunchKernelEx(const void* config, void* function, void** parameters, void** extra);
int cuGetErrorName(int error, const char** name);
int cuGetErrorString(int error, const char** text);
}

namespace gpunetio::launch {
namespace {

constexpr int kErrorNotReady = 600, kCaptureModeRelaxed = 2;
constexpr unsigned kEventDisableTiming = 2;  // a timed event behind a waiting kernel stalls other streams
constexpr uint64_t kSpinNs = 1000000, kLongestSleepNs = 1000000;

// As CUlaunchAttribute and CUlaunchConfig.
struct LaunchAttribute {
    static constexpr int kProgrammaticStreamSerialization = 6;
    int id;
    alignas(8) int value[16];
};
struct LaunchConfig {
    uint32_t sizes[6], shared_mem;
    void* stream;
    const LaunchAttribute* attributes;
    unsigned attribute_count;
};

class Cuda : public Target {
public:
    Cuda(const char* library, void* context) : library_(library), context_(context) {}

    Started start(const Request& request, Event& event) override {
        const Current current(*this);
        Started started;
        started.stream = request.stream;
        started.error = try_start(request, event, started);
        return started;
    }

    // It polls, since CUDA's own synchronise would hold Ctrl-C back. A long wait ends 2% late at most.
    int wait(Event event, uint64_t timeout_ns, uint64_t age_ns) override {
        const Relaxed relaxed(*this);
        for (uint64_t start = 0;;) {
            if (const int status = cuEventQuery(event.handle); status != kErrorNotReady) return status;
            if (!timeout_ns) return kNotReady;
            const uint64_t now = now_ns();
            if (!start) start = now;
            if (now - start >= timeout_ns) return kNotReady;
            if (const uint64_t age = age_ns + now - start; age > kSpinNs) {
                const timespec nap{0, long(std::min(age / 64, kLongestSleepNs))};
                nanosleep(&nap, nullptr);
            }
        }
    }

    int join(void* stream, Event event) override {
        const Current current(*this);
        return capture_of(stream) == Capture::none ? cuStreamWaitEvent(stream, event.handle, 0) : 0;
    }

    bool is_busy(void* stream) override {
        const Current current(*this);
        return capture_of(stream) == Capture::none && has_work(stream);
    }

    std::string fault(Event, int status) override {
        if (!status) return {};
        return describe(status) + "; CUDA cannot go on in this process. compute-sanitizer finds the line";
    }

    std::string describe(int error) override {
        const char *name = nullptr, *text = nullptr;
        cuGetErrorName(error, &name);
        cuGetErrorString(error, &text);
        return std::string(text ? text : "unknown error") + " (" + (name ? name : std::to_string(error)) + ")";
    }

private:
    // `beside` is the legacy stream's while a blocking stream captures: any use of it would spoil that capture.
    enum class Capture { none, active, beside };

    // Leaves the thread's context as it was. Usually it is ours already.
    class Current {
    public:
        explicit Current(Cuda& cuda) : cuda_(cuda) {
            void* context = nullptr;
            cuda.cuCtxGetCurrent(&context);
            pushed_ = context != cuda.context_ && !cuda.cuCtxPushCurrent_v2(cuda.context_);
        }
        ~Current() {
            void* context;
            if (pushed_) cuda_.cuCtxPopCurrent_v2(&context);
        }

    private:
        Cuda& cuda_;
        bool pushed_;
    };

    // In CUDA's default mode, a query spoils any graph that is being captured, on any thread.
    class Relaxed {
    public:
        explicit Relaxed(Cuda& cuda) : cuda_(cuda) { cuda_.cuThreadExchangeStreamCaptureMode(&mode_); }
        ~Relaxed() { cuda_.cuThreadExchangeStreamCaptureMode(&mode_); }

    private:
        Cuda& cuda_;
        int mode_ = kCaptureModeRelaxed;
    };

    int try_start(const Request& request, Event& event, Started& started) {
        started.captured = capture_of(request.stream) == Capture::active;
        for (unsigned i = 0; i < request.caller_count && !started.captured; ++i) {
            const Capture capture = capture_of(request.callers[i]);
            if (capture == Capture::active && request.joins_capture) {
                started.stream = request.callers[i], started.captured = true;
            } else if (capture == Capture::none && has_work(request.callers[i])) {
                if (const int error = record(event, request.callers[i])) return error;
                if (const int error = cuStreamWaitEvent(request.stream, event.handle, 0)) return error;
            }
        }
        if (const int error = request.function ? launch(request, started.stream) : 0) return error;
        if (started.captured) return 0;
        if (const int error = record(event, started.stream)) return error;
        for (unsigned i = 0; request.callers_wait && i < request.caller_count; ++i)
            if (const int error = join(request.callers[i], event)) return error;
        unsigned long long id = 0;
        const int error = cuStreamGetId(started.stream, &id);
        started.stream_id = id;
        return error;
    }

    int launch(const Request& request, void* stream) {
        const uint32_t* n = request.shape.sizes;
        const uint32_t shared_mem = request.shape.shared_mem;
        void** parameters = request.parameter_pointers;
        if (request.shape.cooperative)
            return cuLaunchCooperativeKernel(request.function, n[0], n[1], n[2], n[3], n[4], n[5], shared_mem, stream, parameters);
        if (request.shape.starts_early) {
            const LaunchAttribute early{LaunchAttribute::kProgrammaticStreamSerialization, {1}};
            const LaunchConfig config{{n[0], n[1], n[2], n[3], n[4], n[5]}, shared_mem, stream, &early, 1};
            return cuLaunchKernelEx(&config, request.function, parameters, nullptr);
        }
        return cuLaunchKernel(request.function, n[0], n[1], n[2], n[3], n[4], n[5], shared_mem, stream, parameters, nullptr);
    }

    int record(Event& event, void* stream) {
        if (!event.handle) {
            const Relaxed relaxed(*this);
            if (const int error = cuEventCreate(&event.handle, kEventDisableTiming)) return error;
        }
        return cuEventRecord(event.handle, stream);
    }

    Capture capture_of(void* stream) {
        int status = 0;
        return cuStreamIsCapturing(stream, &status) ? Capture::beside : status ? Capture::active : Capture::none;
    }

    bool has_work(void* stream) {
        const Relaxed relaxed(*this);
        return cuStreamQuery(stream) == kErrorNotReady;
    }

    const char* const library_;  // only for the members below
    void* const context_;

#define GPUNETIO_DRIVER(name) const decltype(&::name) name = GPUNETIO_FIND(library_, name);
    GPUNETIO_DRIVER(cuCtxGetCurrent)
    GPUNETIO_DRIVER(cuCtxPushCurrent_v2)
    GPUNETIO_DRIVER(cuCtxPopCurrent_v2)
    GPUNETIO_DRIVER(cuThreadExchangeStreamCaptureMode)
    GPUNETIO_DRIVER(cuStreamIsCapturing)
    GPUNETIO_DRIVER(cuStreamGetId)
    GPUNETIO_DRIVER(cuStreamQuery)
    GPUNETIO_DRIVER(cuStreamWaitEvent)
    GPUNETIO_DRIVER(cuEventCreate)
    GPUNETIO_DRIVER(cuEventRecord)
    GPUNETIO_DRIVER(cuEventQuery)
    GPUNETIO_DRIVER(cuLaunchKernel)
    GPUNETIO_DRIVER(cuLaunchKernelEx)
    GPUNETIO_DRIVER(cuLaunchCooperativeKernel)
    GPUNETIO_DRIVER(cuGetErrorName)
    GPUNETIO_DRIVER(cuGetErrorString)
#undef GPUNETIO_DRIVER
};

}  // namespace

std::unique_ptr<Target> cuda_target(const char* library, void* context) { return std::make_unique<Cuda>(library, context); }

}  // namespace gpunetio::launch
