// Checks a PyTorch tensor like one that Python has checked before. It needs neither PyTorch's headers nor its library.
#include "types.hpp"

namespace gpunetio::launch {

// As DLPack's DLTensor.
struct DlTensor {
    static constexpr int32_t kCpu = 1, kCuda = 2;
    char* data;
    int32_t device_type, device_id, ndim;
    uint8_t code, bits;
    uint16_t lanes;
    const int64_t *shape, *strides;
    uint64_t byte_offset;
};

namespace {

constexpr size_t kMostKinds = 64;  // a program may make classes without end

// As DLPack's DLPackExchangeAPI.
struct DlExchange {
    uint32_t major, minor;
    void *previous, *allocate, *export_owning, *import_owning;
    TensorKinds::Describe describe;
};

// Python's own check then says what is wrong.
bool decline() {
    if (PyErr_Occurred() && PyErr_ExceptionMatches(PyExc_Exception)) PyErr_Clear();
    return false;
}

bool is_false(PyObject* value, PyObject* method) { return call_method(value, method).get() == Py_False; }

// 0 if it raises.
uint64_t number_from(PyObject* value, PyObject* method) {
    const Ref number = call_method(value, method);
    const uint64_t result = number ? PyLong_AsUnsignedLongLong(number.get()) : ~0ull;
    return result == ~0ull ? 0 : result;
}

// 0 if it is empty, or not contiguous.
uint64_t contiguous_bytes(const DlTensor& tensor) {
    int64_t count = 1;
    for (int32_t axis = tensor.ndim; axis--; count *= tensor.shape[axis])
        if (tensor.strides && tensor.shape[axis] != 1 && tensor.strides[axis] != count) return 0;
    return uint64_t(count) * tensor.bits * tensor.lanes / 8;
}

// DLPack tells nothing of lazy negation or conjugation, or of a storage that was freed or shrunk.
bool check(const TensorKinds& kinds, const TensorKinds::Kind& kind, PyObject* value, Tensor& tensor) {
    const TensorKinds::Describe describe = kind.describe;  // `kind` may move during a call
    const bool is_complex = kind.is_complex;
    if (!is_false(value, GPUNETIO_NAME("is_neg")) || (is_complex && !is_false(value, GPUNETIO_NAME("is_conj")))) return decline();
    tensor.storage = call_method(value, GPUNETIO_NAME("untyped_storage"));
    const uint64_t start = tensor.storage ? number_from(tensor.storage.get(), GPUNETIO_NAME("data_ptr")) : 0;
    const uint64_t capacity = start ? number_from(tensor.storage.get(), GPUNETIO_NAME("nbytes")) : 0;
    DlTensor described;
    if (!capacity || describe(value, &described)) return decline();

    const uint64_t address = reinterpret_cast<uint64_t>(described.data) + described.byte_offset, nbytes = contiguous_bytes(described);
    tensor.address = address, tensor.shape = described.shape, tensor.ndim = described.ndim;
    if (!nbytes || address < start || address + nbytes > start + capacity || address % kinds.alignment) return false;
    if (kinds.gpu >= 0) return described.device_type == DlTensor::kCuda && described.device_id == kinds.gpu;
    Target& target = *kinds.launcher.as<Launcher>()->target;
    return described.device_type == DlTensor::kCpu && target.is_writable(address) && target.is_writable(address + nbytes - 1);
}

// False if it has none like it. DLPack's own type codes would take uint4 for uint8.
bool find(const TensorKinds& kinds, PyObject* value, size_t& index) {
    Ref dtype;
    for (index = 0; index < kinds.known.size(); ++index) {
        if (!Py_IS_TYPE(value, kinds.known[index].type.as<PyTypeObject>())) continue;
        if (!dtype && !(dtype = Ref(PyObject_GetAttr(value, GPUNETIO_NAME("dtype"))))) return decline();
        if (kinds.known[index].dtype.get() == dtype.get()) return true;
    }
    return false;
}

// Null, perhaps with an error set, for a class without DLPack's C API.
TensorKinds::Describe describer_of(PyObject* type) {
    const Ref capsule(PyObject_GetAttrString(type, "__dlpack_c_exchange_api__"));
    const auto* exchange = static_cast<DlExchange*>(capsule ? PyCapsule_GetPointer(capsule.get(), "dlpack_exchange_api") : nullptr);
    return exchange && exchange->major == 1 ? exchange->describe : nullptr;
}

PyObject* add(PyObject* self, PyObject* arguments) {
    TensorKinds& kinds = as<TensorKinds>(self);
    PyObject* value;
    unsigned long long address;
    if (!PyArg_ParseTuple(arguments, "OK", &value, &address)) return nullptr;
    Tensor tensor;
    if (kinds.known.size() < kMostKinds && !find(kinds, value, tensor.kind) && !PyErr_Occurred()) {
        TensorKinds::Kind kind{Ref::to(Py_TYPE(value)), Ref(PyObject_GetAttr(value, GPUNETIO_NAME("dtype")))};
        const Ref is_complex(kind.dtype ? PyObject_GetAttrString(kind.dtype.get(), "is_complex") : nullptr);
        kind.is_complex = is_complex.get() != Py_False, kind.describe = is_complex ? describer_of(kind.type.get()) : nullptr;
        if (kind.describe && check(kinds, kind, value, tensor) && tensor.address == address) kinds.known.push_back(std::move(kind));
    }
    decline();
    return PyErr_Occurred() ? nullptr : Py_NewRef(Py_None);
}

int init_kinds(PyObject* self, PyObject* arguments, PyObject*) {
    TensorKinds& kinds = as<TensorKinds>(self);
    PyObject* launcher;
    if (!PyArg_ParseTuple(arguments, "O!iI", Type<Launcher>::object, &launcher, &kinds.gpu, &kinds.alignment)) return -1;
    kinds.launcher = Ref::to(launcher);
    return 0;
}

PyMethodDef methods[] = {{"add", add, METH_VARARGS}, {}};

}  // namespace

bool TensorKinds::read(PyObject* value, Tensor& tensor) const {
    return find(*this, value, tensor.kind) && check(*this, known[tensor.kind], value, tensor);
}

// Host memory has no allocator that follows streams, so there the launch keeps the storage whatever `release_arrays` says.
Ref TensorKinds::argument_for(Tensor& tensor) const {
    if (gpu >= 0) return Ref(PyLong_FromUnsignedLongLong(tensor.address));
    Ref made(Type<Argument>::make(Type<Argument>::object));
    if (!made) return made;
    made.as<Argument>()->data.assign(reinterpret_cast<const char*>(&tensor.address), sizeof tensor.address);
    made.as<Argument>()->kept = std::move(tensor.storage);
    return made;
}

bool add_tensor_kinds(PyObject* module) {
    using Kinds = Type<TensorKinds>;
    return Kinds::add(module, "gpunetio._runtime._launch.TensorKinds", Kinds::slot(Py_tp_init, init_kinds),
                      Kinds::slot(Py_tp_methods, methods));
}

}  // namespace gpunetio::launch
