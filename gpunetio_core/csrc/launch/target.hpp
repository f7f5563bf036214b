// Where kernels run, as the launcher sees it. Nothing here touches Python.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>

namespace gpunetio::launch {

// A point in a stream: a CUDA event, or a cpu stream and the number of one of its launches.
struct Event {
    void* handle = nullptr;
    uint64_t number = 0;
};

struct Shape {
    uint32_t sizes[6];  // the grid's x, y and z, then the block's
    uint32_t shared_mem = 0;
    bool cooperative = false;
    bool starts_early = false;  // CUDA's programmatic dependent launch: the kernel itself waits for the one ahead
};

struct Request {
    void* function = nullptr;  // with none, it only marks the stream
    Shape shape;
    const char* parameters = nullptr;
    size_t parameter_bytes = 0;
    void** parameter_pointers = nullptr;
    uint64_t seed = 0;

    void* stream = nullptr;
    void* callers[2];  // streams whose work so far comes first
    unsigned caller_count = 0;
    bool joins_capture = false;  // if one of those is capturing, the launch goes there
    bool callers_wait = false;   // and their later work comes after it
};

struct Started {
    int error = 0;
    bool captured = false;
    void* stream = nullptr;
    uint64_t stream_id = 0;  // unlike a handle, never reused
};

// Tells the race checker that a stream's later work, or with none the host's, comes after a launch that has ended.
// Returns 0, or an error.
using Follow = std::function<int(void* stream)>;

class Target {
public:
    static constexpr int kNotReady = -1;

    virtual ~Target() = default;
    // `event` is a spare one, or empty. Unless the launch failed or was captured, it then marks its end.
    virtual Started start(const Request&, Event& event) = 0;
    // 0 once the event has passed, kNotReady after `timeout_ns`, or an error. `age_ns` is how old the launch is.
    virtual int wait(Event, uint64_t timeout_ns, uint64_t age_ns) = 0;
    // Makes the stream's later work come after the event.
    virtual int join(void* stream, Event) = 0;
    // Whether it has work, which a capturing one has not.
    virtual bool is_busy(void* stream) = 0;
    // Why an ended kernel failed, given what `wait` said; or nothing. It does not block.
    virtual std::string fault(Event, int status) = 0;
    // Empty unless the race checker is on.
    virtual Follow end_of(Event) { return {}; }
    virtual std::string describe(int error) = 0;
    virtual void kill(Event) {}
    // Whether kernels can store to that host address, as it is.
    virtual bool is_writable(uint64_t) { return false; }
};

// Both take their functions from a library that is already loaded, and are of no use if `missing_function()` is set.
std::unique_ptr<Target> cuda_target(const char* library, void* context);
std::unique_ptr<Target> cpu_target(const char* library);

void* find_function(const char* library, const char* name);
std::string& missing_function();  // the loader's message
uint64_t now_ns();

// Looks a function up by the name of its declaration.
#define GPUNETIO_FIND(library, name) reinterpret_cast<decltype(&::name)>(::gpunetio::launch::find_function(library, #name))

}  // namespace gpunetio::launch
