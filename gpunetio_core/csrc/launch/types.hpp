// The extension's Python types. _runtime/_launch.pyi documents them for Python's side.
#pragma once

#include <gpunetio/core/abi.h>

#include <deque>
#include <unordered_map>
#include <vector>

#include "python.hpp"
#include "target.hpp"

namespace gpunetio::launch {

// A launch, as the recorder keeps it.
struct Past {
    Ref name;
    uint64_t started_ns;
    unsigned outcome;
};

// What a launch needs to know of a device.
struct Owner {
    PyObject_HEAD
    Ref device;
    Ref stream;  // None, unless launches that name no stream go to one of the device's own
    unsigned long long seed = 0;
    char needs_preparing = false;
    Ref ranges;  // NVTX's domain, while a profiler listens
    std::vector<Past> history;  // a ring, whose size is a power of two
    unsigned long long launches = 0;

    template <class Visit>
    void each_ref(Visit visit) { visit(device), visit(stream), visit(ranges); }
};

// One of our own streams.
struct Stream {
    PyObject_HEAD
    Ref launcher;
    void* handle = nullptr;
    uint64_t process = 0;
    char follows_caller = true;

    template <class Visit>
    void each_ref(Visit visit) { visit(launcher); }
};

// One checked argument, as a kernel takes it.
struct Argument {
    PyObject_HEAD
    std::string data;
    int stamp_at = -1;  // the offset of the word that takes the launch's stamp
    char follows_caller = false;
    Ref owner;   // or None
    Ref guards;  // pairs of a function and what it must still return
    Ref users, kept;

    template <class Visit>
    void each_ref(Visit visit) { visit(owner), visit(guards), visit(users), visit(kept); }
};

struct Launch {
    enum State : int { kStarting, kPending, kCaptured, kFailed, kEnded };

    PyObject_HEAD
    State state = kStarting;
    Ref launcher, kernel, owner;
    Ref values, stream;             // held until it ends
    std::vector<Ref> arguments;     // likewise
    Ref fault;                      // text, if the kernel itself failed
    Ref failure;                    // Python's
    Event event;
    Follow follow;  // once it has ended: that we noticed orders nothing until the program asks
    void* stream_handle = nullptr;
    uint64_t stream_id = 0, started_ns = 0, process = 0;
    uint64_t index = 0;         // in the order in which launches became pending
    uint64_t predecessors = 0;  // those of its stream with a lower index are certainly ahead of it
    unsigned outcome = 0;       // its place in the table, or 0
    unsigned waiters = 0;       // threads that are using the event, without the GIL
    char named_stream = false, killed = false;

    template <class Visit>
    void each_ref(Visit visit) {
        visit(launcher), visit(kernel), visit(owner), visit(values), visit(stream), visit(fault), visit(failure);
        for (Ref& argument : arguments) visit(argument);
    }
};

// The launches of one executor. Only the GIL guards it, so no reference into it is kept across a call that may
// release the GIL: a CUDA call, or the drop of a Python reference.
struct Launcher {
    PyObject_HEAD
    std::unique_ptr<Target> target;
    Ref executor, caller_streams, mark_type;
    Ref failed;  // a list of launches that Python has yet to explain
    Ref last_foreign;  // a stream of CuPy's or PyTorch's, whose handle need not be asked for again
    void* last_foreign_handle = nullptr;
    uint64_t process = 1;
    char is_watched = false;

    gpunetio_outcome* outcomes = nullptr;
    unsigned capacity = 0, next_unused = 1;
    std::deque<unsigned> free_outcomes;
    std::vector<Event> spare_events;
    std::vector<Launch*> starting;
    std::unordered_map<uint64_t, std::deque<Ref>> streams;
    uint64_t launched = 0, ended = 0;

    template <class Visit>
    void each_ref(Visit visit) { visit(executor), visit(caller_streams), visit(mark_type), visit(failed), visit(last_foreign); }

    // These return false, or -1, with a Python error set.
    bool choose_stream(Launch&, PyObject* named, bool must_follow, Request&);
    bool take_outcome(Launch&);
    bool start(Launch&, const Request&);
    int wait(Launch&, uint64_t timeout_ns);
    bool poll(uint64_t stream_id, size_t stride, bool exactly);
    bool read_callers(Request&);
    void release(Launch&);

private:
    void retire(Launch&, int status);
};

// One that has passed a check.
struct Tensor {
    size_t kind;
    uint64_t address;
    const int64_t* shape;  // valid until the next call into Python
    int32_t ndim;
    Ref storage;
};

struct DlTensor;

// The classes of tensor, with their element types, that have passed Python's whole check for one use.
struct TensorKinds {
    using Describe = int (*)(void* tensor, DlTensor*);
    struct Kind {
        Ref type, dtype;
        Describe describe;
        bool is_complex;
    };

    PyObject_HEAD
    Ref launcher;
    std::vector<Kind> known;
    int gpu = -1;
    unsigned alignment = 1;

    template <class Visit>
    void each_ref(Visit visit) {
        visit(launcher);
        for (Kind& kind : known) visit(kind.type), visit(kind.dtype);
    }

    // False if Python must check it. The only error that it leaves set is one such as Ctrl-C's.
    bool read(PyObject* value, Tensor&) const;
    Ref argument_for(Tensor&) const;
};

struct Parameter {
    char kind;  // as in core/signature.cuh
    uint32_t size, offset;
    Ref key;      // under which a handle keeps its Argument for this parameter
    Ref convert;  // Python's checks, for all that is not decided here
    Ref tensors;  // a pointer's TensorKinds
};

struct Kernel {
    PyObject_HEAD
    Ref launcher, owner, launch_type, handle_type;
    Ref name;  // plain text, so it is in no cycle
    std::vector<Parameter> parameters;
    size_t parameter_bytes = 0;
    void *function = nullptr, *capped_function = nullptr;
    unsigned max_threads = 0;
    char starts_early = false;

    template <class Visit>
    void each_ref(Visit visit) {
        visit(launcher), visit(owner), visit(launch_type), visit(handle_type);
        for (Parameter& parameter : parameters) visit(parameter.convert), visit(parameter.tensors);
    }
};

// Null, with an error set, if there is no memory.
Ref make_launch(Launcher&, PyObject* type);
// Gives a Launch that keeps `kept`. The kernel takes the tuple `values`, and then the converted `last`, unless null.
PyObject* start_kernel(PyObject* kernel, const Shape&, PyObject* values, PyObject* last, PyObject* kept, PyObject* stream);

bool add_arguments(PyObject* module);
bool add_launches(PyObject* module);
bool add_kernel(PyObject* module);
bool add_control(PyObject* module);
bool add_tensor_kinds(PyObject* module);
bool add_repeats(PyObject* module);

}  // namespace gpunetio::launch
