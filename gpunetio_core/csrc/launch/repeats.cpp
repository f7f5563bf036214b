// Makes a team's call again, on a tensor like one that Python has planned it for.
#include "types.hpp"

namespace gpunetio::launch {
namespace {

constexpr uint64_t kWide = 16;  // as in team/moving.cuh

struct Plan {
    Ref kernel, values;  // all but the last, which is the tensor
    unsigned blocks, threads;
};

struct Repeats {
    PyObject_HEAD
    Ref kinds, uncollected, failures_view;
    const uint64_t* failures = nullptr;  // kernels change it
    uint64_t failures_seen = 0;
    std::unordered_map<std::string, Plan> plans;
    std::string key;  // kept only so that a call allocates none

    template <class Visit>
    void each_ref(Visit visit) {
        visit(kinds), visit(uncollected), visit(failures_view);
        for (auto& plan : plans) visit(plan.second.kernel), visit(plan.second.values);
    }

    bool is_quiet() const {
        const Launcher& launcher = *kinds.as<TensorKinds>()->launcher.as<Launcher>();
        return __atomic_load_n(failures, __ATOMIC_RELAXED) == failures_seen && !PyDict_Size(uncollected.get()) &&
               !PyList_Size(launcher.failed.get());
    }

    // Checks the tensor, and sets `key` to all that a plan depends on.
    bool read(PyObject* value, PyObject* op, PyObject* tag, Tensor& tensor) {
        if (!PyUnicode_CheckExact(op) || !PyLong_CheckExact(tag) || !kinds.as<TensorKinds>()->read(value, tensor)) return false;
        int overflow;
        Py_ssize_t length;
        const int64_t head[] = {int64_t(tensor.kind), PyLong_AsLongLongAndOverflow(tag, &overflow), tensor.address % kWide == 0, tensor.ndim};
        const char* name = PyUnicode_AsUTF8AndSize(op, &length);
        if (!name) return PyErr_Clear(), false;
        key.assign(reinterpret_cast<const char*>(head), sizeof head);
        key.append(reinterpret_cast<const char*>(tensor.shape), tensor.ndim * sizeof *tensor.shape).append(name, length);
        return !overflow;
    }
};

PyObject* none_or_error() { return PyErr_Occurred() ? nullptr : Py_NewRef(Py_None); }

PyObject* start(PyObject* self, PyObject* const* given, Py_ssize_t count) {
    Repeats& repeats = as<Repeats>(self);
    if (count != 4) return PyErr_Format(PyExc_TypeError, "start() takes a tensor, an operation, a tag and a stream.");
    PyObject *value = given[0], *stream = given[3];
    const TensorKinds& kinds = *repeats.kinds.as<TensorKinds>();
    const bool must_block = kinds.gpu < 0 && stream == Py_None;
    Tensor tensor;
    if (must_block || !repeats.is_quiet() || !repeats.read(value, given[1], given[2], tensor)) return none_or_error();
    const auto found = repeats.plans.find(repeats.key);
    if (found == repeats.plans.end()) Py_RETURN_NONE;

    // Another thread may replace the plan from here on.
    const Plan& plan = found->second;
    const Ref kernel = Ref::to(plan.kernel.get()), first = Ref::to(plan.values.get());
    const Shape shape{{plan.blocks, 1, 1, plan.threads, 1, 1}};
    const Ref last = kinds.argument_for(tensor);
    if (!last) return nullptr;
    return start_kernel(kernel.get(), shape, first.get(), last.get(), value, stream);
}

PyObject* add(PyObject* self, PyObject* arguments) {
    Repeats& repeats = as<Repeats>(self);
    PyObject *value, *op, *tag, *kernel, *values;
    unsigned blocks, threads;
    unsigned long long failures_seen;
    if (!PyArg_ParseTuple(arguments, "OOOO!IIO!K", &value, &op, &tag, Type<Kernel>::object, &kernel, &blocks, &threads,
                          &PyTuple_Type, &values, &failures_seen))
        return nullptr;
    if (size_t(PyTuple_Size(values)) + 1 != as<Kernel>(kernel).parameters.size())
        return PyErr_Format(PyExc_TypeError, "The kernel must take these values, and then the tensor.");
    repeats.failures_seen = failures_seen;
    Plan plan{Ref::to(kernel), Ref::to(values), blocks, threads};
    if (Tensor tensor; repeats.read(value, op, tag, tensor)) std::swap(repeats.plans[repeats.key], plan);
    return none_or_error();
}

int init_repeats(PyObject* self, PyObject* arguments, PyObject*) {
    Repeats& repeats = as<Repeats>(self);
    PyObject *kinds, *uncollected;
    Py_buffer failures;
    if (!PyArg_ParseTuple(arguments, "O!O!y*", Type<TensorKinds>::object, &kinds, &PyDict_Type, &uncollected, &failures)) return -1;
    repeats.kinds = Ref::to(kinds), repeats.uncollected = Ref::to(uncollected), repeats.failures_view = Ref::to(failures.obj);
    repeats.failures = static_cast<const uint64_t*>(failures.buf);
    PyBuffer_Release(&failures);
    return 0;
}

PyMethodDef methods[] = {{"start", reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(start)), METH_FASTCALL},
                         {"add", add, METH_VARARGS}, {}};
#pragma GCC diagnostic ignored "-Winvalid-offsetof"  // it has no virtual base
PyMemberDef members[] = {{"kinds", T_OBJECT, offsetof(Repeats, kinds), READONLY}, {}};

}  // namespace

bool add_repeats(PyObject* module) {
    using Made = Type<Repeats>;
    return Made::add(module, "gpunetio._runtime._launch.Repeats", Made::slot(Py_tp_init, init_repeats),
                     Made::slot(Py_tp_methods, methods), Made::slot(Py_tp_members, members));
}

}  // namespace gpunetio::launch
