// libfabric, loaded at run time. Its other calls are inline, and go through the objects that these return.
#pragma once

#include <rdma/fabric.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_eq.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_rma.h>

#include <chrono>
#include <memory>
#include <stdexcept>

#include "api.h"

namespace gpunetio::ofi {

using Clock = std::chrono::steady_clock;
using namespace std::chrono_literals;

constexpr uint64_t kLongestPiece = 1 << 20;  // of one write or read, so that an abort is prompt

struct Library {
    decltype(&fi_version) version;
    decltype(&fi_getinfo) getinfo;
    decltype(&fi_dupinfo) dupinfo;
    decltype(&fi_freeinfo) freeinfo;
    decltype(&fi_fabric) fabric;
    decltype(&fi_strerror) strerror;
};
extern Library library;

// Throws if `result` is one of libfabric's negative error numbers.
void check(long result, const char* call);

// Keeps the reason for gpunetio_ofi_error.
void remember(const std::exception& error);

struct Close {
    template <class Object>
    void operator()(Object* object) const { fi_close(&object->fid); }
    void operator()(fi_info* info) const { library.freeinfo(info); }
};
template <class Object>
using Owned = std::unique_ptr<Object, Close>;

// Calls `open` with the place for a new object.
template <class Object, class Open>
Owned<Object> make(const char* call, Open open) {
    Object* object = nullptr;
    check(open(&object), call);
    return Owned<Object>(object);
}

}  // namespace gpunetio::ofi
