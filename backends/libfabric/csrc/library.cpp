#include "library.hpp"

#include <arpa/inet.h>
#include <signal.h>

#include <algorithm>
#include <cstring>
#include <string>

namespace gpunetio::ofi {

Library library;

namespace {

thread_local std::string last_error;

// The oldest interface with all that is used here.
constexpr uint32_t kOldestInterface = FI_VERSION(1, 11);
// Below this, EFA's first two generations emulate writes and reads. Above it, structs outgrow those of older headers.
constexpr uint32_t kBestInterface = FI_VERSION(1, 18);
constexpr uint64_t kOrder = FI_ORDER_SAW | FI_ORDER_RMA_WAW | FI_ORDER_RMA_RAW;

// The PSM libraries, which distributions link into libfabric, take over Ctrl-C and more as they load.
constexpr int kSignals[] = {SIGINT, SIGTERM, SIGSEGV, SIGBUS, SIGILL, SIGABRT};
struct sigaction saved_handlers[std::size(kSignals)];

}  // namespace

void check(long result, const char* call) {
    if (result < 0) throw std::runtime_error(std::string(call) + ": " + library.strerror(int(-result)));
}

void remember(const std::exception& error) { last_error = error.what(); }

}  // namespace gpunetio::ofi

using namespace gpunetio::ofi;

const char* gpunetio_ofi_error() { return last_error.c_str(); }
const char* gpunetio_ofi_strerror(int number) { return library.strerror(number); }

void gpunetio_ofi_save_handlers() {
    for (size_t i = 0; i < std::size(kSignals); ++i) sigaction(kSignals[i], nullptr, &saved_handlers[i]);
}

void gpunetio_ofi_restore_handlers() {
    for (size_t i = 0; i < std::size(kSignals); ++i) sigaction(kSignals[i], &saved_handlers[i], nullptr);
}

int gpunetio_ofi_bind(const gpunetio_ofi_functions* functions) try {
    auto bind = [](auto& function, uint64_t address) { function = reinterpret_cast<std::decay_t<decltype(function)>>(address); };
    bind(library.version, functions->fi_version);
    bind(library.getinfo, functions->fi_getinfo);
    bind(library.dupinfo, functions->fi_dupinfo);
    bind(library.freeinfo, functions->fi_freeinfo);
    bind(library.fabric, functions->fi_fabric);
    bind(library.strerror, functions->fi_strerror);
    if (library.version() < kOldestInterface) throw std::runtime_error("it is older than version 1.11");
    return int(library.version());
} catch (const std::exception& error) {
    return remember(error), -1;
}

void* gpunetio_ofi_list(const char* provider, int with_order, int with_hmem) try {
    Owned<fi_info> hints(library.dupinfo(nullptr));
    if (!hints) throw std::bad_alloc();
    hints->caps = FI_MSG | FI_RMA | (with_hmem ? FI_HMEM : 0);
    hints->mode = FI_CONTEXT | FI_CONTEXT2;
    hints->ep_attr->type = FI_EP_RDM;
    hints->tx_attr->op_flags = FI_DELIVERY_COMPLETE;
    hints->tx_attr->msg_order = hints->rx_attr->msg_order = FI_ORDER_SAS | (with_order ? kOrder : 0);
    hints->domain_attr->threading = FI_THREAD_DOMAIN;
    hints->domain_attr->data_progress = FI_PROGRESS_MANUAL;
    hints->domain_attr->resource_mgmt = FI_RM_ENABLED;
    // A provider that needs any other bit does not answer.
    hints->domain_attr->mr_mode = FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY | FI_MR_ENDPOINT |
                                  (with_hmem ? FI_MR_HMEM : 0);
    hints->fabric_attr->prov_name = strdup(provider);
    fi_info* found = nullptr;
    check(library.getinfo(std::min(library.version(), kBestInterface), nullptr, nullptr, 0, hints.get(), &found), "fi_getinfo");
    return found;
} catch (const std::exception& error) {
    return remember(error), nullptr;
}

void gpunetio_ofi_describe(void* answer, gpunetio_ofi_port* port) {
    const fi_info& info = *static_cast<fi_info*>(answer);
    *port = {info.next, info.fabric_attr->prov_name, info.domain_attr->name};
    port->ordered = (info.tx_attr->msg_order & info.rx_attr->msg_order & kOrder) == kOrder &&
                    info.ep_attr->max_order_waw_size > kLongestPiece && info.ep_attr->max_order_raw_size > kLongestPiece;
    const uint32_t format = info.addr_format;
    if (!info.src_addr || (format != FI_SOCKADDR && format != FI_SOCKADDR_IN && format != FI_SOCKADDR_IN6)) return;
    const int family = static_cast<sockaddr*>(info.src_addr)->sa_family;
    if (family == AF_INET)
        inet_ntop(family, &static_cast<sockaddr_in*>(info.src_addr)->sin_addr, port->ip, sizeof port->ip);
    if (family == AF_INET6)
        inet_ntop(family, &static_cast<sockaddr_in6*>(info.src_addr)->sin6_addr, port->ip, sizeof port->ip);
}

void gpunetio_ofi_free_list(void* info) { library.freeinfo(static_cast<fi_info*>(info)); }
