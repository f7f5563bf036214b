// Starts launches in the right stream, keeps what they use until they end, and sets failed ones aside.
#include <algorithm>

#include "types.hpp"

namespace gpunetio::launch {

namespace {

// Launches that nobody waits for are retired this many at a time, with one query.
constexpr size_t kRetiredAtOnce = 16;
// A kernel may have stored a stamped handle for later kernels, so an outcome rests before it is reused.
constexpr size_t kRestingOutcomes = 1024;

bool read_handle(PyObject* number, void*& handle) {
    handle = PyLong_AsVoidPtr(number);
    return handle || !PyErr_Occurred();
}

}  // namespace

Ref make_launch(Launcher& launcher, PyObject* type) {
    Ref made(Type<Launch>::make(reinterpret_cast<PyTypeObject*>(type)));
    if (made) made.as<Launch>()->launcher = Ref::to(&launcher), made.as<Launch>()->process = launcher.process;
    return made;
}

// One stream, or two if PyTorch and CuPy each have one of their own.
bool Launcher::read_callers(Request& request) {
    const Ref current = call(caller_streams.get());
    if (!current) return false;
    request.caller_count = PyLong_CheckExact(current.get()) ? 1 : 2;
    if (request.caller_count == 1) return read_handle(current.get(), request.callers[0]);
    return read_handle(PyTuple_GetItem(current.get(), 0), request.callers[0]) &&
           read_handle(PyTuple_GetItem(current.get(), 1), request.callers[1]);
}

bool Launcher::choose_stream(Launch& launch, PyObject* named, bool must_follow, Request& request) {
    launch.named_stream = named != Py_None;
    if (named == Py_None && launch.owner) named = launch.owner.as<Owner>()->stream.get();
    if (named == Py_None) {
        if (!read_callers(request)) return false;
        request.stream = request.callers[--request.caller_count];
        request.callers_wait = request.joins_capture = true;
        return true;
    }
    launch.stream = Ref::to(named);
    const Stream* own = Type<Stream>::has(named) ? &as<Stream>(named) : nullptr;
    if (own && own->launcher.as<Launcher>() == this && own->process == process) {
        request.stream = own->handle;
        request.joins_capture = own->follows_caller;
        return !own->follows_caller || read_callers(request);
    }
    if (named == last_foreign.get()) {
        request.stream = last_foreign_handle;
    } else {
        const Ref handle = call_method(executor.get(), GPUNETIO_NAME("foreign_stream"), named);
        if (!handle || !read_handle(handle.get(), request.stream)) return false;
        last_foreign_handle = request.stream, last_foreign = Ref::to(named);
    }
    return !must_follow || read_callers(request);
}

bool Launcher::take_outcome(Launch& launch) {
    while (next_unused == capacity && free_outcomes.empty())
        if (!call_method(executor.get(), GPUNETIO_NAME("await_outcome"))) return false;
    if (next_unused < capacity && free_outcomes.size() < kRestingOutcomes) {
        launch.outcome = next_unused++;
    } else {
        launch.outcome = free_outcomes.front();
        free_outcomes.pop_front();
    }
    outcomes[launch.outcome].source = 0;
    return true;
}

bool Launcher::start(Launch& launch, const Request& request) {
    starting.push_back(&launch);
    // First, since the launch itself may block on a host thread that is asleep.
    const bool watched = is_watched || call_method(executor.get(), GPUNETIO_NAME("watch"));
    Started started;
    if (watched) {
        if (!spare_events.empty()) launch.event = spare_events.back(), spare_events.pop_back();
        launch.predecessors = launched;
        const WithoutGil released;
        started = target->start(request, launch.event);
    }
    starting.erase(std::find(starting.begin(), starting.end(), &launch));
    if (!watched) return false;
    if (started.error) {
        const Ref cause(PyUnicode_FromString(target->describe(started.error).c_str()));
        if (cause) call_method(executor.get(), GPUNETIO_NAME("raise_launch_error"), cause.get());
        return false;
    }

    launch.stream_handle = started.stream;
    launch.started_ns = now_ns();
    if (started.captured) {
        launch.state = Launch::kCaptured;
        return bool(call_method(executor.get(), GPUNETIO_NAME("add_to_graph"), object_of(launch)));
    }
    launch.state = Launch::kPending;
    launch.stream_id = started.stream_id, launch.index = launched++;
    std::deque<Ref>& pending = streams[started.stream_id];
    pending.push_back(Ref::to(&launch));
    return pending.size() % (2 * kRetiredAtOnce) || poll(started.stream_id, kRetiredAtOnce, false);
}

// 1 once it has ended, and then all that were ahead of it in its stream are retired too.
int Launcher::wait(Launch& launch, uint64_t timeout_ns) {
    if (launch.state != Launch::kPending) return launch.state != Launch::kStarting;
    const Ref stream = Ref::to(launch.stream.get());  // a cpu event needs it
    const Event event = launch.event;
    int status;
    ++launch.waiters;
    {
        const WithoutGil released;
        status = target->wait(event, timeout_ns, timeout_ns ? now_ns() - launch.started_ns : 0);
    }
    --launch.waiters;
    if (launch.state != Launch::kPending) {  // another thread was quicker, and left the event to us
        if (!launch.waiters && launch.event.handle) spare_events.push_back(std::exchange(launch.event, {}));
        return 1;
    }
    if (status == Target::kNotReady) return 0;

    // All states change before any reference is dropped.
    std::vector<Ref> retired;
    std::deque<Ref>& pending = streams[launch.stream_id];
    retire(launch, status);
    while (!pending.empty()) {
        Launch& first = *pending.front().as<Launch>();
        if (first.state == Launch::kPending && (status || first.index >= launch.predecessors)) break;
        if (first.state == Launch::kPending) retire(first, 0);
        retired.push_back(std::move(pending.front()));
        pending.pop_front();
    }
    if (launch.state == Launch::kEnded) release(launch);
    for (const Ref& each : retired)
        if (each.as<Launch>()->state == Launch::kEnded) release(*each.as<Launch>());
    return PyErr_Occurred() ? -1 : 1;
}

void Launcher::retire(Launch& launch, int status) {
    const std::string fault = target->fault(launch.event, status);
    const bool has_failed_call = launch.outcome && __atomic_load_n(&outcomes[launch.outcome].source, __ATOMIC_ACQUIRE);
    launch.state = fault.empty() && !has_failed_call ? Launch::kEnded : Launch::kFailed;
    launch.follow = target->end_of(launch.event);
    ++ended;
    if (!launch.waiters) spare_events.push_back(std::exchange(launch.event, {}));
    if (!fault.empty()) launch.fault = Ref(PyUnicode_DecodeUTF8(fault.data(), fault.size(), "replace"));
    if (launch.state == Launch::kFailed) PyList_Append(failed.get(), object_of(launch));
}

void Launcher::release(Launch& launch) {
    launch.state = Launch::kEnded;
    if (launch.outcome) free_outcomes.push_back(std::exchange(launch.outcome, 0));
    const std::vector<Ref> arguments = std::move(launch.arguments);
    launch.values = {}, launch.stream = {};
}

// Retires a stream's launches that have ended. Its cost grows with those, never with the ones that are left.
bool Launcher::poll(uint64_t stream_id, size_t stride, bool exactly) {
    for (;;) {
        const auto found = streams.find(stream_id);
        if (found == streams.end()) return true;
        std::deque<Ref>& pending = found->second;
        if (pending.empty()) {
            if (exactly) streams.erase(found);
            return true;
        }
        if (pending.front().as<Launch>()->state != Launch::kPending) {  // it was retired out of turn
            const Ref dropped = std::move(pending.front());
            pending.pop_front();
            continue;
        }
        if (!exactly && pending.size() <= stride) return true;
        const size_t place = std::min(stride, pending.size()) - 1;
        const Ref next = Ref::to(pending[place].get());
        const bool was_pending = next.as<Launch>()->state == Launch::kPending;
        const int has_ended = wait(*next.as<Launch>(), 0);
        if (has_ended < 0) return false;
        if (has_ended && was_pending) continue;
        if (!exactly || !place) return true;
        stride = 1;
    }
}

}  // namespace gpunetio::launch
