// libfabric's fabric, domain and endpoint.
#pragma once

#include <algorithm>
#include <random>

#include "library.hpp"

namespace gpunetio::ofi {

// Operations under way on an endpoint. EFA pins a packet for each, and must have those of a whole piece at once.
constexpr size_t kEndpointDepth = 2 * GPUNETIO_OFI_WINDOW;

class Provider {
public:
    explicit Provider(const fi_info* chosen) : info(library.dupinfo(chosen)) {
        if (!info) throw std::bad_alloc();
        info->tx_attr->op_flags = 0;  // EFA would add them to each send's own
        for (size_t* size : {&info->tx_attr->size, &info->rx_attr->size}) *size = std::min(*size, kEndpointDepth);
        fabric = make<fid_fabric>("fi_fabric", [&](auto out) { return library.fabric(info->fabric_attr, out, nullptr); });
        domain = make<fid_domain>("fi_domain", [&](auto out) { return fi_domain(fabric.get(), info.get(), out, nullptr); });
    }

    bool needs(int mr_mode) const { return info->domain_attr->mr_mode & mr_mode; }
    // As tcp and net are. A NIC's provider asks something of registrations.
    bool is_software() const { return !info->domain_attr->mr_mode; }

    // What a peer calls the first byte of a registration.
    uint64_t base(const void* start) const { return needs(FI_MR_VIRT_ADDR) ? reinterpret_cast<uint64_t>(start) : 0; }

    // `gpu` is -1 for host memory. `endpoint` is needed only with FI_MR_ENDPOINT.
    Owned<fid_mr> enrol(void* start, uint64_t bytes, uint64_t access, int gpu, fid_ep* endpoint) {
        iovec range{start, bytes};
        fi_mr_attr attributes{};
        attributes.mr_iov = &range;
        attributes.iov_count = 1;
        attributes.access = access;
        if (gpu >= 0) attributes.iface = FI_HMEM_CUDA, attributes.device.cuda = gpu;
        auto region = make<fid_mr>("fi_mr_regattr", [&](auto out) {
            int result = -FI_ENOKEY;  // the key is taken
            for (int tries = 0; tries < 8 && result == -FI_ENOKEY; ++tries) {
                attributes.requested_key = needs(FI_MR_PROV_KEY) ? 0 : random_key();
                result = fi_mr_regattr(domain.get(), &attributes, 0, out);
            }
            return result;
        });
        if (needs(FI_MR_ENDPOINT)) {
            check(fi_mr_bind(region.get(), &endpoint->fid, 0), "fi_mr_bind");
            check(fi_mr_enable(region.get()), "fi_mr_enable");
        }
        return region;
    }

    Owned<fi_info> info;
    Owned<fid_fabric> fabric;
    Owned<fid_domain> domain;

private:
    uint64_t random_key() {
        const uint64_t key = uint64_t(entropy_()) << 32 | entropy_(), bytes = info->domain_attr->mr_key_size;
        return bytes && bytes < 8 ? key >> (64 - 8 * bytes) : key;
    }

    std::random_device entropy_;
};

// A reliable endpoint with one peer.
struct Endpoint {
    explicit Endpoint(Provider& provider) {
        fid_domain* domain = provider.domain.get();
        fi_cq_attr cq_attributes{};
        cq_attributes.size = 4 * GPUNETIO_OFI_WINDOW;
        cq_attributes.format = FI_CQ_FORMAT_MSG;
        fi_av_attr av_attributes{};
        av_attributes.type = provider.info->domain_attr->av_type;
        av_attributes.count = 1;
        cq = make<fid_cq>("fi_cq_open", [&](auto out) { return fi_cq_open(domain, &cq_attributes, out, nullptr); });
        av = make<fid_av>("fi_av_open", [&](auto out) { return fi_av_open(domain, &av_attributes, out, nullptr); });
        ep = make<fid_ep>("fi_endpoint", [&](auto out) { return fi_endpoint(domain, provider.info.get(), out, nullptr); });
        check(fi_ep_bind(ep.get(), &cq->fid, FI_TRANSMIT | FI_RECV), "fi_ep_bind");
        check(fi_ep_bind(ep.get(), &av->fid, 0), "fi_ep_bind");
        // tcp would spend three file descriptors on events that never come.
        if (!provider.is_software()) bind_events(provider.fabric.get());
        forbid(kSharedMemoryPermitted);  // EFA would reach this host's peers through shm
        if (provider.info->caps & FI_HMEM && forbid(kCudaApiPermitted) == -FI_EOPNOTSUPP)
            throw std::runtime_error("with hmem it would call CUDA, which may wait for the kernel that waits for it; "
                                     "install GPUDirect RDMA and GDRCopy, or turn hmem off");
        check(fi_enable(ep.get()), "fi_enable");
        check(fi_getname(&ep->fid, name, &name_bytes), "fi_getname");
    }

    // `peer_name` is padded with zeros to the longest name, since the provider decides how much to read.
    void connect(const char* peer_name) {
        int inserted = fi_av_insert(av.get(), peer_name, 1, &peer, 0, nullptr);
        check(inserted == 0 ? -FI_EADDRNOTAVAIL : inserted, "fi_av_insert");
    }

    Owned<fid_eq> eq;  // or null
    Owned<fid_cq> cq;
    Owned<fid_av> av;
    Owned<fid_ep> ep;
    fi_addr_t peer = FI_ADDR_UNSPEC;
    alignas(8) char name[GPUNETIO_OFI_LONGEST_NAME + 1] = {};
    size_t name_bytes = GPUNETIO_OFI_LONGEST_NAME;

private:
    // FI_OPT_CUDA_API_PERMITTED and FI_OPT_SHARED_MEMORY_PERMITTED, which the headers of 1.18 and 1.21 brought.
    static constexpr int kCudaApiPermitted = 10, kSharedMemoryPermitted = 11;

    int forbid(int option) {
        const bool permitted = false;
        if (library.version() < FI_VERSION(1, 18)) return -FI_ENOPROTOOPT;
        return fi_setopt(&ep->fid, FI_OPT_ENDPOINT, option, &permitted, sizeof permitted);
    }

    // EFA reports there what belongs to no operation of ours, and aborts the process if it cannot.
    void bind_events(fid_fabric* fabric) {
        fi_eq_attr attributes{};
        fid_eq* opened = nullptr;
        int result = fi_eq_open(fabric, &attributes, &opened, nullptr);
        if (!result) eq.reset(opened), result = fi_ep_bind(ep.get(), &eq->fid, 0);
        if (result == -FI_ENOSYS || result == -FI_EINVAL || result == -FI_EOPNOTSUPP) eq.reset();
        else check(result, "binding an event queue");
    }
};

}  // namespace gpunetio::ofi
