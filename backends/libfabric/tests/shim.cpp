// Stands in for libfabric, over the real one, as a provider like EFA's or Slingshot's.
//
// It promises no order but that of sends, holds writes back so that later messages pass them, and lets them go last
// first. With SHIM_LIES set it promises order all the same. It demands FI_MR_LOCAL, FI_MR_ENDPOINT and
// FI_MR_PROV_KEY, and aborts the process when they are not honoured. So it does for an endpoint on which EFA or cxi would
// abort, wait for a kernel, use shm, or waste time or memory. It claims to be version 1.22, or SHIM_MINOR_VERSION.
//
// With SHIM_ONLY_COUNTS set it does none of that, and counts the real provider's writes and reads.
#include <dlfcn.h>
#include <rdma/fabric.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_rma.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <mutex>
#include <set>
#include <thread>
#include <vector>

namespace {

using Clock = std::chrono::steady_clock;
constexpr auto kHold = std::chrono::milliseconds(3);
constexpr int kDemands = FI_MR_LOCAL | FI_MR_ENDPOINT | FI_MR_PROV_KEY;
constexpr int kCudaApiPermitted = 10, kSharedMemoryPermitted = 11;

#define REAL(name) reinterpret_cast<decltype(&name)>(dlsym(real_library(), #name))
#define LOCKED std::lock_guard lock(mutex)

void* real_library() {
    static void* handle = dlopen("libfabric.so.1", RTLD_NOW | RTLD_DEEPBIND);
    return handle;
}

void demand(bool holds, const char* what) {
    if (!holds) fprintf(stderr, "shim: %s\n", what), abort();
}

struct Registration {
    const char* start;
    size_t bytes;
    fid* endpoint = nullptr;
    bool enabled = false;
};
struct Write {
    fi_msg_rma message;
    uint64_t flags;
    std::vector<iovec> local;
    std::vector<fi_rma_iov> remote;
};
struct Held {
    fid* cq;
    Clock::time_point due;
    std::vector<Write> writes;
    fid* eq;
    bool may_call_cuda, may_use_shm;
};

std::recursive_mutex mutex;
std::map<void*, Registration> registrations;  // by descriptor
std::map<fid_ep*, Held> endpoints;
uint64_t last_key = 1000;
std::atomic<bool> loses_writes, holds_closes;
std::set<fid*> with_errors;  // event queues

// One of the provider's tables of functions, and our changed copy.
template <class Table>
struct Patch {
    Table real, ours;
    Table& onto(Table*& table) {
        if (!real.size) real = ours = *table;
        table = &ours;
        return ours;
    }
};
Patch<fi_ops_fabric> fabric_calls;
Patch<fi_ops_domain> domain_calls;
Patch<fi_ops_mr> mr_calls;
Patch<fi_ops> mr_basics, ep_basics;
Patch<fi_ops_msg> msg_calls;
Patch<fi_ops_rma> rma_calls;
Patch<fi_ops_cq> cq_calls;
Patch<fi_ops_eq> eq_calls;
Patch<fi_ops_ep> ep_calls;

void check_local(fid_ep* ep, const iovec* parts, void** descriptors, size_t count) {
    LOCKED;
    for (size_t i = 0; i < count; ++i) {
        auto found = registrations.find(descriptors[i]);
        demand(found != registrations.end(), "local memory is not registered");
        const Registration& known = found->second;
        demand(known.enabled && known.endpoint == &ep->fid, "local memory is not enabled on this endpoint");
        auto* start = static_cast<const char*>(parts[i].iov_base);
        demand(start >= known.start && start + parts[i].iov_len <= known.start + known.bytes, "outside its region");
    }
}

void* descriptor_of(fid* region) { return fi_mr_desc(reinterpret_cast<fid_mr*>(region)); }

int on_register(fid* domain, const fi_mr_attr* asked, uint64_t flags, fid_mr** region) {
    LOCKED;
    fi_mr_attr attributes = *asked;
    attributes.requested_key = ++last_key;
    if (int error = mr_calls.real.regattr(domain, &attributes, flags, region)) return error;
    registrations[fi_mr_desc(*region)] = {static_cast<char*>(asked->mr_iov->iov_base), asked->mr_iov->iov_len};
    fi_ops& basics = mr_basics.onto((*region)->fid.ops);
    basics.bind = [](fid* self, fid* endpoint, uint64_t) {
        LOCKED;
        return registrations.at(descriptor_of(self)).endpoint = endpoint, 0;
    };
    basics.control = [](fid* self, int command, void*) {
        LOCKED;
        return registrations.at(descriptor_of(self)).enabled = command == FI_ENABLE, 0;
    };
    basics.close = [](fid* self) {
        LOCKED;
        registrations.erase(descriptor_of(self));
        return mr_basics.real.close(self);
    };
    return 0;
}

ssize_t on_write(fid_ep* ep, const fi_msg_rma* message, uint64_t flags) {
    check_local(ep, message->msg_iov, message->desc, message->iov_count);
    demand(flags & FI_DELIVERY_COMPLETE, "a write's completion would not mean delivery");
    LOCKED;
    Held& held = endpoints.at(ep);
    if (loses_writes) return with_errors.insert(held.eq), 0;
    if (held.writes.empty()) held.due = Clock::now() + kHold;
    held.writes.push_back({*message, flags, {message->msg_iov, message->msg_iov + message->iov_count},
                           {message->rma_iov, message->rma_iov + message->rma_iov_count}});
    return 0;
}

ssize_t on_cq_read(fid_cq* cq, void* entries, size_t count) {
    {
        LOCKED;
        for (auto& [ep, held] : endpoints)
            for (; held.cq == &cq->fid && !held.writes.empty() && Clock::now() > held.due; held.writes.pop_back()) {
                Write& write = held.writes.back();
                write.message.msg_iov = write.local.data();
                write.message.rma_iov = write.remote.data();
                write.message.desc = nullptr;
                if (rma_calls.real.writemsg(ep, &write.message, write.flags)) break;
            }
    }
    return cq_calls.real.read(cq, entries, count);
}

void watch_events(fid_eq* eq) {
    fi_ops_eq& events = eq_calls.onto(eq->ops);
    events.read = [](fid_eq* eq, uint32_t* kind, void* entry, size_t bytes, uint64_t flags) -> ssize_t {
        LOCKED;
        return with_errors.count(&eq->fid) ? -FI_EAVAIL : eq_calls.real.read(eq, kind, entry, bytes, flags);
    };
    events.readerr = [](fid_eq* eq, fi_eq_err_entry* entry, uint64_t) -> ssize_t {
        LOCKED;
        with_errors.erase(&eq->fid), entry->err = FI_EHOSTUNREACH;
        return sizeof *entry;
    };
}

int on_option(fid* self, int, int option, const void* value, size_t bytes) {
    LOCKED;
    Held& held = endpoints.at(reinterpret_cast<fid_ep*>(self));
    if (fi_version() < FI_VERSION(1, option == kCudaApiPermitted ? 18 : 21)) return -FI_ENOPROTOOPT;
    if (bytes != sizeof(bool)) return -FI_EINVAL;
    if (option == kCudaApiPermitted && getenv("SHIM_NEEDS_CUDA")) return -FI_EOPNOTSUPP;
    if (option == kCudaApiPermitted) held.may_call_cuda = *static_cast<const bool*>(value);
    if (option == kSharedMemoryPermitted) held.may_use_shm = *static_cast<const bool*>(value);
    return 0;
}

int on_control(fid* self, int command, void* argument) {
    LOCKED;
    if (const Held& held = endpoints.at(reinterpret_cast<fid_ep*>(self)); command == FI_ENABLE) {
        demand(held.eq, "an error with no operation would abort the process");
        demand(!held.may_call_cuda, "the endpoint may call CUDA");
        demand(!held.may_use_shm, "the endpoint may use shm");
    }
    return ep_basics.real.control(self, command, argument);
}

// Providers read these once, as the first fi_getinfo starts them.
struct Variables {
    static bool is(const char* name, char value) { return getenv(name) && *getenv(name) == value; }
    const bool uses_shm = !is("FI_EFA_ENABLE_SHM_TRANSFER", '0'), registers_with_cuda = !is("FI_CXI_DISABLE_HOST_REGISTER", '1');
};
const Variables& variables() {
    static const Variables read;
    return read;
}

// The real provider is not to see our demands.
template <class Call>
int undemanding(fi_info* info, Call call) {
    LOCKED;
    const uint64_t hmem = info->caps & FI_HMEM;
    info->domain_attr->mr_mode &= ~kDemands, info->caps &= ~hmem;
    int result = call();
    info->domain_attr->mr_mode |= kDemands, info->caps |= hmem;
    return result;
}

int on_endpoint(fid_domain* domain, fi_info* info, fid_ep** made, void* context) {
    LOCKED;
    if (int error = undemanding(info, [&] { return domain_calls.real.endpoint(domain, info, made, context); }))
        return error;
    demand(!(info->tx_attr->op_flags & FI_DELIVERY_COMPLETE), "each send would wait for its delivery");
    demand(info->tx_attr->size + info->rx_attr->size <= 1024, "the endpoint would pin over 1,024 packets");
    demand(!variables().registers_with_cuda, "closing the endpoint would wait for every kernel");
    endpoints[*made].may_call_cuda = info->caps & FI_HMEM && fi_version() >= FI_VERSION(1, 18);
    endpoints[*made].may_use_shm = variables().uses_shm;
    ep_calls.onto((*made)->ops).setopt = on_option;
    fi_ops& basics = ep_basics.onto((*made)->fid.ops);
    basics.control = on_control;
    basics.bind = [](fid* self, fid* other, uint64_t flags) {
        LOCKED;
        if (other->fclass == FI_CLASS_CQ) {
            endpoints[reinterpret_cast<fid_ep*>(self)].cq = other;
            cq_calls.onto(reinterpret_cast<fid_cq*>(other)->ops).read = on_cq_read;
        } else if (other->fclass == FI_CLASS_EQ) {
            endpoints[reinterpret_cast<fid_ep*>(self)].eq = other;
            watch_events(reinterpret_cast<fid_eq*>(other));
        }
        return ep_basics.real.bind(self, other, flags);
    };
    basics.close = [](fid* self) {
        while (holds_closes) std::this_thread::yield();
        LOCKED;
        for (auto& [descriptor, known] : registrations) demand(known.endpoint != self, "a region outlives its endpoint");
        endpoints.erase(reinterpret_cast<fid_ep*>(self));
        return ep_basics.real.close(self);
    };
    fi_ops_msg& messages = msg_calls.onto((*made)->msg);
    messages.sendmsg = [](fid_ep* ep, const fi_msg* message, uint64_t flags) {
        check_local(ep, message->msg_iov, message->desc, message->iov_count);
        return msg_calls.real.sendmsg(ep, message, flags);
    };
    messages.recv = [](fid_ep* ep, void* start, size_t bytes, void* descriptor, fi_addr_t from, void* context) {
        iovec room{start, bytes};
        check_local(ep, &room, &descriptor, 1);
        return msg_calls.real.recv(ep, start, bytes, descriptor, from, context);
    };
    fi_ops_rma& transfers = rma_calls.onto((*made)->rma);
    transfers.writemsg = on_write;
    transfers.readmsg = [](fid_ep* ep, const fi_msg_rma* message, uint64_t flags) {
        check_local(ep, message->msg_iov, message->desc, message->iov_count);
        return rma_calls.real.readmsg(ep, message, flags);
    };
    return 0;
}

int on_domain(fid_fabric* fabric, fi_info* info, fid_domain** made, void* context) {
    LOCKED;
    if (int error = undemanding(info, [&] { return fabric_calls.real.domain(fabric, info, made, context); }))
        return error;
    domain_calls.onto((*made)->ops).endpoint = on_endpoint;
    mr_calls.onto((*made)->mr).regattr = on_register;
    return 0;
}

std::atomic<int> started_transfers, shown_writes;

int on_counted_domain(fid_fabric* fabric, fi_info* info, fid_domain** made, void* context) {
    LOCKED;
    if (int error = fabric_calls.real.domain(fabric, info, made, context)) return error;
    fi_ops_domain& calls = domain_calls.onto((*made)->ops);
    calls.endpoint = [](fid_domain* domain, fi_info* info, fid_ep** made, void* context) {
        if (int error = domain_calls.real.endpoint(domain, info, made, context)) return error;
        fi_ops_rma& transfers = rma_calls.onto((*made)->rma);
        transfers.writemsg = [](fid_ep* ep, const fi_msg_rma* message, uint64_t flags) {
            const ssize_t result = rma_calls.real.writemsg(ep, message, flags);
            return started_transfers += !result, result;
        };
        transfers.readmsg = [](fid_ep* ep, const fi_msg_rma* message, uint64_t flags) {
            const ssize_t result = rma_calls.real.readmsg(ep, message, flags);
            return started_transfers += !result, result;
        };
        return 0;
    };
    calls.cq_open = [](fid_domain* domain, fi_cq_attr* attributes, fid_cq** made, void* context) {
        if (int error = domain_calls.real.cq_open(domain, attributes, made, context)) return error;
        cq_calls.onto((*made)->ops).read = [](fid_cq* cq, void* entries, size_t room) {
            const ssize_t count = cq_calls.real.read(cq, entries, room);
            for (ssize_t i = 0; i < count; ++i)
                shown_writes += bool(static_cast<fi_cq_msg_entry*>(entries)[i].flags & FI_REMOTE_WRITE);
            return count;
        };
        return 0;
    };
    return 0;
}

}  // namespace

extern "C" {

// Since the last call: the writes and reads that were started, and the writes that gave their target a completion.
int shim_take_started() { return started_transfers.exchange(0); }
int shim_take_shown() { return shown_writes.exchange(0); }

// From now on a write shows only as an error on an event queue, as on EFA when the peer has died.
void shim_lose_writes() { loses_writes = true; }
// Meanwhile, closing an endpoint waits, as a call of CUDA's does for a kernel.
void shim_hold_closes(int holds) { holds_closes = holds; }

const char* fi_strerror(int number) { return REAL(fi_strerror)(number); }
uint32_t fi_version() { return FI_VERSION(1, getenv("SHIM_MINOR_VERSION") ? atoi(getenv("SHIM_MINOR_VERSION")) : 22); }
fi_info* fi_dupinfo(const fi_info* info) { return REAL(fi_dupinfo)(info); }
void fi_freeinfo(fi_info* info) { REAL(fi_freeinfo)(info); }

int fi_getinfo(uint32_t version, const char* node, const char* service, uint64_t flags, const fi_info* hints,
               fi_info** found) {
    if (getenv("SHIM_ONLY_COUNTS"))
        return REAL(fi_getinfo)(std::min(version, REAL(fi_version)()), node, service, flags, hints, found);
    variables();
    demand(version == std::min<uint32_t>(fi_version(), FI_VERSION(1, 18)), "EFA would emulate RDMA, or refuse that version");
    if ((hints->domain_attr->mr_mode & kDemands) != kDemands) return -FI_ENODATA;
    if (hints->tx_attr->msg_order != FI_ORDER_SAS && !getenv("SHIM_LIES")) return -FI_ENODATA;
    fi_info plain = *hints;
    plain.caps &= ~FI_HMEM;
    if (int error = REAL(fi_getinfo)(std::min(version, REAL(fi_version)()), node, service, flags, &plain, found)) return error;
    for (fi_info* info = *found; info; info = info->next) info->domain_attr->mr_mode |= kDemands, info->caps |= hints->caps & FI_HMEM;
    return 0;
}

int fi_fabric(fi_fabric_attr* attributes, fid_fabric** made, void* context) {
    LOCKED;
    if (int error = REAL(fi_fabric)(attributes, made, context)) return error;
    fabric_calls.onto((*made)->ops).domain = getenv("SHIM_ONLY_COUNTS") ? on_counted_domain : on_domain;
    return 0;
}

}  // extern "C"
