// The plain records that Python fills for the launch path: owners, streams and checked arguments.
#include "types.hpp"

namespace gpunetio::launch {
namespace {

int init_owner(PyObject* self, PyObject* arguments, PyObject*) {
    Owner& owner = as<Owner>(self);
    PyObject* device;
    if (!PyArg_ParseTuple(arguments, "OK", &device, &owner.seed)) return -1;
    owner.device = Ref::to(device), owner.stream = Ref::to(Py_None);
    return 0;
}

// Oldest first.
PyObject* history(PyObject* self, PyObject*) {
    const Owner& owner = as<Owner>(self);
    std::vector<Past> kept;  // first, since making an object may run the collector, and so a launch
    for (size_t step = 0; step < owner.history.size(); ++step)
        if (const Past& past = owner.history[(owner.launches + step) & (owner.history.size() - 1)]; past.name)
            kept.push_back({Ref::to(past.name.get()), past.started_ns, past.outcome});
    Ref list(PyList_New(0));
    for (const Past& past : kept) {
        const Ref item(Py_BuildValue("OKI", past.name.get(), static_cast<unsigned long long>(past.started_ns), past.outcome));
        if (!list || !item || PyList_Append(list.get(), item.get())) return nullptr;
    }
    return list.release();
}

PyObject* keep_launches(PyObject* self, PyObject* number) {
    Owner& owner = as<Owner>(self);
    const size_t count = PyLong_AsSize_t(number);
    if (PyErr_Occurred()) return nullptr;
    if (count & (count - 1)) return PyErr_Format(PyExc_ValueError, "A history's size is a power of two.");
    std::vector<Past> resized(count);
    for (size_t back = 1; back <= std::min(count, owner.history.size()); ++back)
        resized[(owner.launches - back) & (count - 1)] = std::move(owner.history[(owner.launches - back) & (owner.history.size() - 1)]);
    owner.history = std::move(resized);
    Py_RETURN_NONE;
}

PyMethodDef owner_methods[] = {{"history", history, METH_NOARGS}, {"keep_launches", keep_launches, METH_O}, {}};

int init_stream(PyObject* self, PyObject* arguments, PyObject*) {
    Stream& stream = as<Stream>(self);
    PyObject* launcher;
    unsigned long long handle;
    if (!PyArg_ParseTuple(arguments, "O!K", Type<Launcher>::object, &launcher, &handle)) return -1;
    stream.launcher = Ref::to(launcher), stream.process = as<Launcher>(launcher).process;
    stream.handle = reinterpret_cast<void*>(handle);
    return 0;
}

int init_argument(PyObject* self, PyObject* arguments, PyObject* keywords) {
    static const char* names[] = {"data", "kept", "owner", "users", "guards", "stamp_at", "follows_caller", nullptr};
    Argument& argument = as<Argument>(self);
    PyObject *data, *kept, *owner = nullptr, *users = nullptr, *guards = nullptr;
    int follows_caller = false;
    if (!PyArg_ParseTupleAndKeywords(arguments, keywords, "SO|$O!OO!ip", const_cast<char**>(names), &data, &kept,
                                     Type<Owner>::object, &owner, &users, &PyTuple_Type, &guards,
                                     &argument.stamp_at, &follows_caller))
        return -1;
    argument.data.assign(PyBytes_AsString(data), PyBytes_Size(data));
    if (argument.stamp_at + 4 > int(argument.data.size()) && argument.stamp_at >= 0) {
        PyErr_SetString(PyExc_ValueError, "The stamp lies outside the argument.");
        return -1;
    }
    argument.follows_caller = follows_caller;
    argument.kept = Ref::to(kept), argument.owner = Ref::to(owner), argument.users = Ref::to(users);
    argument.guards = Ref::to(guards && PyTuple_Size(guards) ? guards : nullptr);
    return 0;
}

#pragma GCC diagnostic ignored "-Winvalid-offsetof"  // none of these types has a virtual base
PyMemberDef owner_members[] = {{"device", T_OBJECT, offsetof(Owner, device), READONLY},
                               {"stream", T_OBJECT, offsetof(Owner, stream)},
                               {"ranges", T_OBJECT, offsetof(Owner, ranges)},
                               {"launches", T_ULONGLONG, offsetof(Owner, launches), READONLY},
                               {"needs_preparing", T_BOOL, offsetof(Owner, needs_preparing)}, {}};
PyMemberDef stream_members[] = {{"_handle", T_ULONGLONG, offsetof(Stream, handle), READONLY},
                                {"_follows_caller", T_BOOL, offsetof(Stream, follows_caller)}, {}};
PyMemberDef argument_members[] = {{"users", T_OBJECT, offsetof(Argument, users), READONLY}, {}};

template <class T, class... Slots>
bool add_record(PyObject* module, const char* name, initproc init, PyMemberDef* members, Slots... more) {
    return Type<T>::add(module, name, Type<T>::slot(Py_tp_init, init), Type<T>::slot(Py_tp_members, members), more...);
}

}  // namespace

bool add_arguments(PyObject* module) {
    return add_record<Owner>(module, "gpunetio._runtime._launch.Owner", init_owner, owner_members, Type<Owner>::slot(Py_tp_methods, owner_methods)) &&
           add_record<Stream>(module, "gpunetio._runtime._launch.Stream", init_stream, stream_members) &&
           add_record<Argument>(module, "gpunetio._runtime._launch.Argument", init_argument, argument_members);
}

}  // namespace gpunetio::launch
