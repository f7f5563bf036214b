// The driver calls of the launch path. Streams are small numbers, and work ends when the test says so.
#include <cstdint>
#include <cstdio>
#include <string>

namespace {

constexpr int kStreams = 8, kNotReady = 600;
struct Event {
    intptr_t stream;
    uint64_t place;
};
uint64_t queued[kStreams];
std::string text;
void* current = nullptr;
int mode = 0;

template <class... Values>
void note(const char* format, Values... values) {
    char line[100];
    if (text.size() < 10000) text.append(line, snprintf(line, sizeof line, format, values...));
}

}  // namespace

extern "C" {

uint64_t ended[kStreams];
int capturing[kStreams], launch_error, query_error, events, queries, unsafe_calls;

void finish(intptr_t stream, uint64_t left) { ended[stream] = queued[stream] - left; }
const char* take_log() {
    static std::string taken;
    taken.swap(text), text.clear();
    return taken.c_str();
}

int cuCtxGetCurrent(void** context) { return *context = current, 0; }
int cuCtxPushCurrent_v2(void* context) { return current = context, 0; }
int cuCtxPopCurrent_v2(void**) { return current = nullptr, 0; }
int cuThreadExchangeStreamCaptureMode(int* other) { return std::swap(mode, *other), 0; }
int cuStreamIsCapturing(intptr_t stream, int* status) { return *status = capturing[stream], 0; }
int cuStreamGetId(intptr_t stream, unsigned long long* id) { return *id = stream, 0; }
int cuStreamQuery(intptr_t stream) { return unsafe_calls += !mode, ended[stream] < queued[stream] ? kNotReady : 0; }
int cuStreamWaitEvent(intptr_t stream, Event* event, unsigned) { return note("%ld waits for %ld;", stream, event->stream), 0; }
int cuEventCreate(Event** event, unsigned) { return unsafe_calls += !mode, ++events, *event = new Event, 0; }
int cuEventRecord(Event* event, intptr_t stream) { return *event = {stream, queued[stream]}, 0; }
int cuEventQuery(Event* event) {
    unsafe_calls += !mode, ++queries;
    return ended[event->stream] < event->place ? kNotReady : query_error;
}
int cuLaunchKernel(intptr_t function, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned shared_mem,
                   intptr_t stream, void** parameters, void**) {
    if (launch_error || !current) return launch_error ? launch_error : 201;
    queued[stream] += !capturing[stream];
    return note("%ld runs %ld(%d) with %u;", stream, function, *static_cast<int*>(parameters[0]), shared_mem), 0;
}
int cuLaunchCooperativeKernel(intptr_t function, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                              unsigned shared_mem, intptr_t stream, void** parameters) {
    note("together%s", " ");
    return cuLaunchKernel(function, 0, 0, 0, 0, 0, 0, shared_mem, stream, parameters, nullptr);
}
struct LaunchConfig {  // CUlaunchConfig
    unsigned sizes[6], shared_mem;
    intptr_t stream;
    const int* attribute;  // its id, and 8 bytes on, its value
    unsigned attributes;
};
int cuLaunchKernelEx(const LaunchConfig* config, intptr_t function, void** parameters, void**) {
    note("%u attribute %d=%d ", config->attributes, config->attribute[0], config->attribute[2]);
    return cuLaunchKernel(function, 0, 0, 0, 0, 0, 0, config->shared_mem, config->stream, parameters, nullptr);
}
int cuGetErrorName(int, const char** name) { return *name = "CUDA_ERROR_PLANTED", 0; }
int cuGetErrorString(int, const char** words) { return *words = "a planted error", 0; }
}
