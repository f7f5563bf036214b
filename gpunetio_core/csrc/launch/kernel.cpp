// A kernel's call. It decides the usual cases itself, and leaves the rest, and every refusal's words, to Python.
#include <cmath>
#include <cstring>

#include "types.hpp"

namespace gpunetio::launch {
namespace {

// CUDA's limits, kept on the CPU too so that what runs there runs on a GPU.
constexpr uint32_t kLargest[6] = {2147483647, 65535, 65535, 1024, 1024, 64};
constexpr uint64_t kMaxBlockThreads = 1024;
constexpr size_t kUsualBytes = 1024, kUsualCount = 32;

// On the stack, unless it is unusually long.
template <class T, size_t usual>
class Scratch {
public:
    explicit Scratch(size_t count) : more_(count > usual ? count : 0) {}
    T* data() { return more_.empty() ? own_ : more_.data(); }

private:
    T own_[usual];
    std::vector<T> more_;
};

bool read_size(PyObject* value, uint32_t largest, uint32_t& size) {
    int overflow = 0;
    const long long number = PyLong_CheckExact(value) ? PyLong_AsLongLongAndOverflow(value, &overflow) : 0;
    size = uint32_t(number);
    return number >= 1 && number <= largest;
}

bool read_sizes(PyObject* value, const uint32_t* largest, uint32_t* sizes) {
    sizes[0] = sizes[1] = sizes[2] = 1;
    if (!PyTuple_CheckExact(value)) return read_size(value, largest[0], sizes[0]);
    const Py_ssize_t count = PyTuple_Size(value);
    for (Py_ssize_t i = 0; i < count; ++i)
        if (i == 3 || !read_size(PyTuple_GetItem(value, i), largest[i], sizes[i])) return false;
    return count;
}

uint64_t threads_of(const Shape& shape) { return uint64_t(shape.sizes[3]) * shape.sizes[4] * shape.sizes[5]; }

bool read_shape(PyObject* self, PyObject* grid, PyObject* block, PyObject* shared_mem, PyObject* cooperative, Shape& shape) {
    if (!shared_mem && !cooperative && read_sizes(grid, kLargest, shape.sizes) &&
        read_sizes(block, kLargest + 3, shape.sizes + 3) && threads_of(shape) <= kMaxBlockThreads)
        return true;
    const Ref zero(PyLong_FromLong(0));
    const Ref checked = call_method(self, GPUNETIO_NAME("_check_shape"), grid, block, shared_mem ? shared_mem : zero.get(),
                                    cooperative ? cooperative : Py_False);
    uint32_t* n = shape.sizes;
    int is_cooperative = false;
    if (!checked || !PyArg_ParseTuple(checked.get(), "IIIIIIIp", n, n + 1, n + 2, n + 3, n + 4, n + 5, &shape.shared_mem, &is_cooperative))
        return false;
    shape.cooperative = is_cooperative;
    return true;
}

// False unless it is a plain number in the parameter's range, or None for a pointer.
bool pack_number(const Parameter& parameter, PyObject* value, char* into) {
    if (parameter.kind == 'f' && PyFloat_CheckExact(value)) {
        const double number = PyFloat_AsDouble(value);
        const float narrow = float(number);
        if (parameter.size == 8) return memcpy(into, &number, 8);
        return (std::isfinite(narrow) || !std::isfinite(number)) && memcpy(into, &narrow, 4);
    }
    if (parameter.kind == '*') return value == Py_None && memset(into, 0, parameter.size);
    if (parameter.kind == 'b' && PyBool_Check(value)) return *into = value == Py_True, true;
    if ((parameter.kind != 'i' && parameter.kind != 'u') || !PyLong_CheckExact(value)) return false;
    int overflow = 0;
    const long long number = PyLong_AsLongLongAndOverflow(value, &overflow);
    const unsigned bits = 8 * parameter.size - (parameter.kind == 'i');
    const long long above = bits < 64 ? number >> bits : -(number < 0);
    return !overflow && (above == 0 || (above == -1 && parameter.kind == 'i')) && memcpy(into, &number, parameter.size);
}

// Whether each registered tensor still has the memory that it had.
bool guards_hold(const Argument& argument) {
    for (Py_ssize_t i = 0, count = PyTuple_Size(argument.guards.get()); i < count; ++i) {
        PyObject* guard = PyTuple_GetItem(argument.guards.get(), i);
        const Ref now = call(PyTuple_GetItem(guard, 0));
        if (!now || PyObject_RichCompareBool(now.get(), PyTuple_GetItem(guard, 1), Py_EQ) != 1) return false;
    }
    return true;
}

// An Argument, bytes or an address; null, with an error set, if the value will not do.
Ref convert(const Kernel& kernel, const Parameter& parameter, PyObject* value) {
    if (Py_IS_TYPE(value, Type<Argument>::object)) return Ref::to(value);
    if (PyObject_TypeCheck(value, kernel.handle_type.as<PyTypeObject>())) {
        const Ref checked(PyObject_GetAttr(value, GPUNETIO_NAME("_arguments")));
        Ref known = Ref::to(checked ? PyDict_GetItemWithError(checked.get(), parameter.key.get()) : nullptr);
        if (known && (!known.as<Argument>()->guards || guards_hold(*known.as<Argument>()))) return known;
    } else if (const TensorKinds* kinds = parameter.tensors.as<TensorKinds>()) {
        if (Tensor tensor; kinds->read(value, tensor)) return kinds->argument_for(tensor);
    }
    return PyErr_Occurred() ? Ref() : call(parameter.convert.get(), value);
}

class Packer {
public:
    explicit Packer(const Kernel& kernel)
        : kernel_(kernel), bytes_(kernel.parameter_bytes), pointers_(kernel.parameters.size()), stamps_(kernel.parameters.size()) {}

    bool pack(Launch& launch, PyObject* values, PyObject* last, Request& request) {
        for (size_t i = 0; i < kernel_.parameters.size(); ++i) {
            const Parameter& parameter = kernel_.parameters[i];
            const bool is_converted = last && i + 1 == kernel_.parameters.size();
            PyObject* value = is_converted ? last : PyTuple_GetItem(values, i);
            char* into = bytes_.data() + parameter.offset;
            pointers_.data()[i] = into;
            if (pack_number(parameter, value, into)) continue;
            const Ref converted = is_converted ? Ref::to(value) : convert(kernel_, parameter, value);
            if (!converted || !place(launch, converted.get(), into, parameter.size)) return false;
        }
        if (!launch.owner) launch.owner = Ref::to(kernel_.owner.get());
        if (!prepare(*launch.owner.as<Owner>())) return false;
        request.parameters = bytes_.data(), request.parameter_bytes = kernel_.parameter_bytes;
        request.parameter_pointers = pointers_.data(), request.seed = launch.owner.as<Owner>()->seed;
        return true;
    }

    bool stamp(Launcher& launcher, Launch& launch) {
        if (stamp_count_ && !launcher.take_outcome(launch)) return false;
        for (size_t i = 0; i < stamp_count_; ++i) {
            uint32_t word;
            memcpy(&word, stamps_.data()[i], sizeof word);
            word = word % (1u << GPUNETIO_STAMP_SHIFT) | launch.outcome << GPUNETIO_STAMP_SHIFT;
            memcpy(stamps_.data()[i], &word, sizeof word);
        }
        return true;
    }

    bool must_follow = false;

private:
    bool place(Launch& launch, PyObject* converted, char* into, size_t size) {
        if (PyLong_CheckExact(converted)) {
            void* address = PyLong_AsVoidPtr(converted);
            return (address || !PyErr_Occurred()) && copy(into, size, &address, sizeof address);
        }
        if (PyBytes_Check(converted)) return copy(into, size, PyBytes_AsString(converted), PyBytes_Size(converted));

        const Argument& argument = as<Argument>(converted);
        if (!copy(into, size, argument.data.data(), argument.data.size())) return false;
        launch.arguments.reserve(kernel_.parameters.size());
        launch.arguments.push_back(Ref::to(converted));
        must_follow |= argument.follows_caller;
        // The launch belongs to the device of its first queue, or else of its first handle.
        if (argument.owner && (!launch.owner || (argument.stamp_at >= 0 && !stamp_count_))) launch.owner = Ref::to(argument.owner.get());
        if (argument.stamp_at >= 0) stamps_.data()[stamp_count_++] = into + argument.stamp_at;
        return !argument.owner || prepare(*argument.owner.as<Owner>());
    }

    static bool prepare(Owner& owner) {
        return !owner.needs_preparing || call_method(owner.device.get(), GPUNETIO_NAME("_prepare_launch"));
    }

    static bool copy(char* into, size_t size, const void* from, size_t given) {
        if (given == size) return memcpy(into, from, size);
        PyErr_Format(PyExc_TypeError, "The kernel takes %zu bytes where its argument has %zu. Compile it again.", size, given);
        return false;
    }

    const Kernel& kernel_;
    Scratch<char, kUsualBytes> bytes_;
    Scratch<void*, kUsualCount> pointers_;
    Scratch<char*, kUsualCount> stamps_;
    size_t stamp_count_ = 0;
};

bool start_and_record(Launcher& launcher, Launch& launch, const Request& request, PyObject* name) {
    Owner& owner = *launch.owner.as<Owner>();
    const Ref ranges = Ref::to(owner.ranges.get());
    if (ranges && !call_method(ranges.get(), GPUNETIO_NAME("push"), name)) return false;
    const bool has_started = launcher.start(launch, request);
    if (has_started && !owner.history.empty())
        owner.history[owner.launches++ & (owner.history.size() - 1)] = {Ref::to(name), launch.started_ns, launch.outcome};
    if (!ranges) return has_started;
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    if (!call_method(ranges.get(), GPUNETIO_NAME("pop")) && has_started) return false;
    PyErr_Restore(type, value, traceback);
    return has_started;
}

PyObject* call_kernel(PyObject* self, PyObject* given, PyObject* keywords) {
    const Kernel& kernel = as<Kernel>(self);
    PyObject *grid, *block, *values = nullptr, *stream = Py_None, *shared_mem = nullptr, *cooperative = nullptr;
    if (const Py_ssize_t count = PyTuple_Size(given); !keywords && (count == 3 || count == 4)) {
        grid = PyTuple_GetItem(given, 0), block = PyTuple_GetItem(given, 1), values = PyTuple_GetItem(given, 2);
        if (count == 4) stream = PyTuple_GetItem(given, 3);
    } else {
        static const char* names[] = {"grid", "block", "args", "stream", "shared_mem", "cooperative", nullptr};
        if (!PyArg_ParseTupleAndKeywords(given, keywords, "OO|OO$OO:kernel", const_cast<char**>(names), &grid, &block,
                                         &values, &stream, &shared_mem, &cooperative))
            return nullptr;
    }
    if (!kernel.launcher) return PyErr_Format(PyExc_TypeError, "Kernels come from gpunetio.compile().");

    Shape shape;
    if (!read_shape(self, grid, block, shared_mem, cooperative, shape)) return nullptr;
    const bool is_usual = values && PyTuple_CheckExact(values) && size_t(PyTuple_Size(values)) == kernel.parameters.size();
    const Ref counted = is_usual ? Ref::to(values) : call_method(self, GPUNETIO_NAME("_check_count"), values);
    return counted ? start_kernel(self, shape, counted.get(), nullptr, counted.get(), stream) : nullptr;
}

int init_kernel(PyObject* self, PyObject* arguments, PyObject*) {
    Kernel& kernel = as<Kernel>(self);
    PyObject *launcher, *owner, *launch_type, *handle_type, *parameters, *name;
    unsigned long long function, capped_function;
    if (!PyArg_ParseTuple(arguments, "O!O!O!O!KKIO!U", Type<Launcher>::object, &launcher, Type<Owner>::object, &owner,
                          &PyType_Type, &launch_type, &PyType_Type, &handle_type, &function, &capped_function,
                          &kernel.max_threads, &PyList_Type, &parameters, &name))
        return -1;
    for (Py_ssize_t i = 0; i < PyList_Size(parameters); ++i) {
        int kind;
        uint32_t size, offset;
        PyObject *key, *convert, *tensors;
        if (!PyArg_ParseTuple(PyList_GetItem(parameters, i), "CIIUOO", &kind, &size, &offset, &key, &convert, &tensors)) return -1;
        kernel.parameters.push_back({char(kind), size, offset, Ref::to(key), Ref::to(convert),
                                     Ref::to(Type<TensorKinds>::has(tensors) ? tensors : nullptr)});
        kernel.parameter_bytes = offset + size;
    }
    kernel.launcher = Ref::to(launcher), kernel.owner = Ref::to(owner), kernel.name = Ref::to(name);
    kernel.launch_type = Ref::to(launch_type), kernel.handle_type = Ref::to(handle_type);
    kernel.function = reinterpret_cast<void*>(function), kernel.capped_function = reinterpret_cast<void*>(capped_function);
    return 0;
}

#pragma GCC diagnostic ignored "-Winvalid-offsetof"  // it has no virtual base
PyMemberDef kernel_members[] = {{"_starts_early", T_BOOL, offsetof(Kernel, starts_early)}, {}};

}  // namespace

PyObject* start_kernel(PyObject* self, const Shape& shape, PyObject* values, PyObject* last, PyObject* kept, PyObject* stream) {
    const Kernel& kernel = as<Kernel>(self);
    Request request;
    request.shape = shape, request.shape.starts_early = kernel.starts_early;
    const bool needs_cap = kernel.capped_function && threads_of(shape) > kernel.max_threads;
    request.function = needs_cap ? kernel.capped_function : kernel.function;

    Launcher& launcher = *kernel.launcher.as<Launcher>();
    Ref made = make_launch(launcher, kernel.launch_type.get());
    if (!made) return nullptr;
    Launch& launch = *made.as<Launch>();
    launch.kernel = Ref::to(self), launch.values = Ref::to(kept);

    Packer packer(kernel);
    if (packer.pack(launch, values, last, request) && launcher.choose_stream(launch, stream, packer.must_follow, request) &&
        packer.stamp(launcher, launch) && start_and_record(launcher, launch, request, kernel.name.get()))
        return made.release();
    if (launch.state == Launch::kStarting) {
        if (launch.outcome) launcher.free_outcomes.push_back(launch.outcome);
        if (launch.event.handle) launcher.spare_events.push_back(launch.event);
        launch.state = Launch::kEnded;
    }
    return nullptr;
}

bool add_kernel(PyObject* module) {
    using Kernels = Type<Kernel>;
    return Kernels::add(module, "gpunetio._runtime._launch.Kernel", Kernels::slot(Py_tp_init, init_kernel),
                        Kernels::slot(Py_tp_call, call_kernel), Kernels::slot(Py_tp_members, kernel_members));
}

}  // namespace gpunetio::launch
