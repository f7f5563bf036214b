// What Python may do to a launcher and its launches.
#include "types.hpp"

namespace gpunetio::launch {
namespace {

constexpr size_t kPollStride = 64;

int init_launcher(PyObject* self, PyObject* arguments, PyObject*) {
    Launcher& launcher = as<Launcher>(self);
    PyObject *executor, *caller_streams, *mark_type;
    const char* library;
    unsigned long long context, outcomes;
    if (!PyArg_ParseTuple(arguments, "OOOsKKI", &executor, &caller_streams, &mark_type, &library, &context, &outcomes,
                          &launcher.capacity))
        return -1;
    launcher.target = context ? cuda_target(library, reinterpret_cast<void*>(context)) : cpu_target(library);
    if (const std::string missing = std::exchange(missing_function(), {}); !missing.empty()) {
        PyErr_SetString(PyExc_OSError, missing.c_str());
        return -1;
    }
    launcher.executor = Ref::to(executor), launcher.caller_streams = Ref::to(caller_streams);
    launcher.mark_type = Ref::to(mark_type), launcher.failed = Ref(PyList_New(0));
    launcher.outcomes = reinterpret_cast<gpunetio_outcome*>(outcomes);
    return launcher.failed ? 0 : -1;
}

PyObject* poll(PyObject* self, PyObject*) {
    Launcher& launcher = as<Launcher>(self);
    std::vector<uint64_t> ids;
    for (const auto& stream : launcher.streams) ids.push_back(stream.first);
    for (uint64_t id : ids)
        if (!launcher.poll(id, kPollStride, true)) return nullptr;
    return PyLong_FromUnsignedLongLong(launcher.launched - launcher.ended + launcher.starting.size());
}

PyObject* pending(PyObject* self, PyObject*) {
    Launcher& launcher = as<Launcher>(self);
    Ref list(PyList_New(0));  // first, since it may run the collector
    if (!list) return nullptr;
    for (const auto& stream : launcher.streams)
        for (const Ref& launch : stream.second)
            if (launch.as<Launch>()->state == Launch::kPending && PyList_Append(list.get(), launch.get())) return nullptr;
    for (Launch* launch : launcher.starting)
        if (PyList_Append(list.get(), object_of(*launch))) return nullptr;
    return list.release();
}

PyObject* mark(PyObject* self, PyObject* given) {
    Launcher& launcher = as<Launcher>(self);
    unsigned long long stream;
    PyObject *arguments, *values;
    if (!PyArg_ParseTuple(given, "KO!O", &stream, &PyList_Type, &arguments, &values)) return nullptr;
    Ref made = make_launch(launcher, launcher.mark_type.get());
    if (!made) return nullptr;
    for (Py_ssize_t i = 0; i < PyList_Size(arguments); ++i) made.as<Launch>()->arguments.push_back(Ref::to(PyList_GetItem(arguments, i)));
    made.as<Launch>()->stream = Ref::to(values);
    Request request;
    request.stream = reinterpret_cast<void*>(stream);
    return launcher.start(*made.as<Launch>(), request) ? made.release() : nullptr;
}

PyObject* is_busy(PyObject* self, PyObject* number) {
    void* stream = PyLong_AsVoidPtr(number);
    if (PyErr_Occurred()) return nullptr;
    bool busy;
    {
        const WithoutGil released;
        busy = as<Launcher>(self).target->is_busy(stream);
    }
    return PyBool_FromLong(busy);
}

// The parent's launches are leaked: their threads are gone, and dropping them would release the parent's resources.
PyObject* after_fork(PyObject* self, PyObject*) {
    Launcher& launcher = as<Launcher>(self);
    for (auto& stream : launcher.streams)
        for (Ref& launch : stream.second) launch.release();
    launcher.streams.clear(), launcher.starting.clear();
    launcher.failed.release();
    launcher.failed = Ref(PyList_New(0));
    launcher.ended = launcher.launched, launcher.is_watched = false;
    ++launcher.process;
    return launcher.failed ? Py_NewRef(Py_None) : nullptr;
}

Launcher& launcher_of(PyObject* self) { return *as<Launch>(self).launcher.as<Launcher>(); }

// False, with an error set, for one that another process started.
bool is_ours(PyObject* self) {
    if (as<Launch>(self).launcher && as<Launch>(self).process == launcher_of(self).process) return true;
    call_method(self, GPUNETIO_NAME("_raise_foreign"));
    return false;
}

PyObject* ends_within(PyObject* self, PyObject* number) {
    const double seconds = PyFloat_AsDouble(number);
    if (PyErr_Occurred() || !is_ours(self)) return nullptr;
    Launch& launch = as<Launch>(self);
    const int has_ended = launcher_of(self).wait(launch, uint64_t(seconds * 1e9));
    if (has_ended > 0 && launch.follow) launch.follow(nullptr);
    return has_ended < 0 ? nullptr : PyBool_FromLong(has_ended);
}

int join_pending(Launcher& launcher, Launch& launch, void* stream) {
    const Ref held = Ref::to(launch.stream.get());
    const Event event = launch.event;
    int error;
    ++launch.waiters;
    {
        const WithoutGil released;
        error = launcher.target->join(stream, event);
    }
    if (!--launch.waiters && launch.state != Launch::kPending) launcher.spare_events.push_back(std::exchange(launch.event, {}));
    return error;
}

PyObject* join(PyObject* self, PyObject* number) {
    Launch& launch = as<Launch>(self);
    void* stream = PyLong_AsVoidPtr(number);
    if (PyErr_Occurred() || !is_ours(self)) return nullptr;
    int error = 0;
    if (launch.state == Launch::kPending && stream != launch.stream_handle) error = join_pending(launcher_of(self), launch, stream);
    else if (launch.follow) error = launch.follow(stream);
    if (!error) Py_RETURN_NONE;
    const Ref cause(PyUnicode_FromString(launcher_of(self).target->describe(error).c_str()));
    if (cause) call_method(launcher_of(self).executor.get(), GPUNETIO_NAME("raise_launch_error"), cause.get());
    return nullptr;
}

PyObject* kill(PyObject* self, PyObject*) {
    Launch& launch = as<Launch>(self);
    if (!is_ours(self)) return nullptr;
    if (launch.state == Launch::kPending) launch.killed = true, launcher_of(self).target->kill(launch.event);
    Py_RETURN_NONE;
}

PyObject* release(PyObject* self, PyObject*) {
    Launch& launch = as<Launch>(self);
    if (launch.state == Launch::kFailed || launch.state == Launch::kCaptured) {
        const bool was_captured = launch.state == Launch::kCaptured;
        launcher_of(self).release(launch);
        if (was_captured) launch.state = Launch::kCaptured;
    }
    Py_RETURN_NONE;
}

PyObject* release_arrays(PyObject* self, PyObject*) {
    as<Launch>(self).values = {};
    Py_RETURN_NONE;
}

PyObject* arguments_of(PyObject* self, PyObject*) {
    Ref list(PyList_New(0));  // first, since it may run the collector
    for (const Ref& argument : as<Launch>(self).arguments)
        if (!list || PyList_Append(list.get(), argument.get())) return nullptr;
    return list.release();
}

PyMethodDef launcher_methods[] = {{"poll", poll, METH_NOARGS},  {"pending", pending, METH_NOARGS},
                                  {"mark", mark, METH_VARARGS}, {"is_busy", is_busy, METH_O},
                                  {"after_fork", after_fork, METH_NOARGS}, {}};
constexpr char kReleaseArrays[] =
    "release_arrays($self, /)\n--\n\nStops keeping its GPU tensors and CuPy arrays alive, for a caller that knows that "
    "their memory is reused only by later work on its stream.";
PyMethodDef launch_methods[] = {{"_ends_within", ends_within, METH_O}, {"_join", join, METH_O},
                                {"_kill", kill, METH_NOARGS}, {"_release", release, METH_NOARGS},
                                {"_arguments", arguments_of, METH_NOARGS},
                                {"release_arrays", release_arrays, METH_NOARGS, kReleaseArrays}, {}};

#pragma GCC diagnostic ignored "-Winvalid-offsetof"  // none of these types has a virtual base
PyMemberDef launcher_members[] = {{"failed", T_OBJECT, offsetof(Launcher, failed), READONLY},
                                  {"ended", T_ULONGLONG, offsetof(Launcher, ended), READONLY},
                                  {"is_watched", T_BOOL, offsetof(Launcher, is_watched)}, {}};
PyMemberDef launch_members[] = {{"_state", T_INT, offsetof(Launch, state), READONLY},
                                {"_kernel", T_OBJECT, offsetof(Launch, kernel), READONLY},
                                {"_owner", T_OBJECT, offsetof(Launch, owner), READONLY},
                                {"_fault", T_OBJECT, offsetof(Launch, fault), READONLY},
                                {"_failure", T_OBJECT, offsetof(Launch, failure)},
                                {"_stream", T_ULONGLONG, offsetof(Launch, stream_handle), READONLY},
                                {"_outcome", T_UINT, offsetof(Launch, outcome), READONLY},
                                {"_named_stream", T_BOOL, offsetof(Launch, named_stream), READONLY},
                                {"_killed", T_BOOL, offsetof(Launch, killed), READONLY}, {}};

}  // namespace

bool add_launches(PyObject* module) {
    using Launchers = Type<Launcher>;
    using Launches = Type<Launch>;
    return Launchers::add(module, "gpunetio._runtime._launch.Launcher", Launchers::slot(Py_tp_init, init_launcher),
                          Launchers::slot(Py_tp_methods, launcher_methods), Launchers::slot(Py_tp_members, launcher_members)) &&
           Launches::add(module, "gpunetio._runtime._launch.Launch", Launches::slot(Py_tp_methods, launch_methods),
                         Launches::slot(Py_tp_members, launch_members)) &&
           !PyModule_AddIntConstant(module, "CAPTURED", Launch::kCaptured) &&
           !PyModule_AddIntConstant(module, "FAILED", Launch::kFailed) && !PyModule_AddIntConstant(module, "ENDED", Launch::kEnded);
}

}  // namespace gpunetio::launch
