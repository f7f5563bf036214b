// libdoca_verbs: contexts, domains, congestion groups, and queues in the caller's own memory.
#include <devx.hpp>

#include "card.hpp"

using namespace stand_in;

namespace {

constexpr uint32_t COMPLETION = 64, SEND_ENTRY = 64, RECEIVE_ENTRY = 16, RECORD = 8;

bool is_power_of_two(uint64_t count) { return count && !(count & (count - 1)); }

Object& member(const Object& attributes, const char* field, const char* kind, Handle context) {
    Object& object = find(attributes.pointer(field), kind);
    expect(object.pointer("context") == context, std::string("the ") + field + " is another context's");
    return object;
}

// Where `bytes` begin in one of the umems of `attributes`.
uint8_t* place(const Object& attributes, const std::string& field, Handle context, uint64_t bytes, uint64_t alignment,
               bool cpu_reads) {
    Object& umem = member(attributes, field.c_str(), "umem", context);
    uint64_t offset = attributes.get((field + "_offset").c_str());
    expect(offset % alignment == 0, "the " + field + "'s offset is misaligned");
    expect(offset <= umem.get("size") && bytes <= umem.get("size") - offset, "the " + field + " is too small");
    if (cpu_reads && umem.get("on_gpu")) refuse(NOT_SUPPORTED, "the double has completions and records on the host");
    return umem.pointer<uint8_t>("address") + offset;
}

bool is_zero(const uint8_t* record) { return !memcmp(record, "\0\0\0\0\0\0\0", RECORD); }

}  // namespace

EXPORT doca_verbs_bridge_verbs_context_create(void* device, uint32_t flags, Handle* context) {
    return call(__func__, [&] {
        Handle& result = out(context);
        expect(device && !flags, "a context takes a device and no flags");
        note("device", foreign<const char*>(IBVERBS, "ibv_get_device_name", device));
        if (switched_off("CARD_SUPPORTED")) refuse(NOT_SUPPORTED, "the card is too old");
        if (!getenv("DOUBLE_FABRIC")) refuse(NOT_SUPPORTED, "the stand-in runs only on the ConnectX double");
        void* opened = foreign<void*>(IBVERBS, "ibv_open_device", device);
        if (!opened) refuse(DRIVER, strerror(errno));
        Object& made = make("context", {}, {{"ibv_context", number(opened)}});
        made.release = [opened] { foreign<int>(IBVERBS, "ibv_close_device", opened); };
        result = made.handle;
    });
}
DESTROYS(doca_verbs_context_destroy, "context")

extern "C" void* doca_verbs_bridge_get_ibv_ctx(Handle context) {
    void* result = nullptr;
    getter(__func__, [&] { result = find(context, "context").pointer("ibv_context"); });
    return result;
}

EXPORT doca_verbs_pd_create(Handle context, Handle* pd) {
    return call(__func__, [&] {
        Handle& result = out(pd);
        void* domain = foreign<void*>(IBVERBS, "ibv_alloc_pd", find(context, "context").pointer("ibv_context"));
        if (!domain) refuse(DRIVER, strerror(errno));
        Object& made = make("pd", {context}, {{"ibv_pd", number(domain)}, {"context", number(context)}});
        made.release = [domain] {
            expect(!foreign<int>(IBVERBS, "ibv_dealloc_pd", domain), "memory is still registered in the pd", IN_USE);
        };
        result = made.handle;
    });
}
DESTROYS(doca_verbs_pd_destroy, "pd")

extern "C" void* doca_verbs_bridge_verbs_pd_get_ibv_pd(Handle pd) {
    void* result = nullptr;
    getter(__func__, [&] { result = find(pd, "pd").pointer("ibv_pd"); });
    return result;
}

EXPORT doca_verbs_cc_group_create(Handle context, Handle attributes, Handle* group) {
    return call(__func__, [&] {
        Handle& result = out(group);
        find(context, "context");
        note("hint_bytes", find(attributes, "cc_group_attr").get("hint_bytes"));
        result = make("cc_group", {context}, {{"context", number(context)}}).handle;
    });
}
DESTROYS(doca_verbs_cc_group_destroy, "cc_group")

EXPORT doca_verbs_cq_create(Handle context, Handle attributes, Handle* cq) {
    return call(__func__, [&] {
        Handle& result = out(cq);
        find(context, "context");
        Object& asked = find(attributes, "cq_attr");
        note(asked);
        uint64_t count = asked.get("cq_size");
        expect(asked.get("external_datapath_en"), "the caller's memory needs the external data path");
        expect(is_power_of_two(count), "cq_size is a power of two");
        uint8_t* entries = place(asked, "external_umem", context, count * COMPLETION + RECORD, PAGE, true);
        uint8_t* record = entries + count * COMPLETION;
        for (uint8_t* entry = entries; entry < record; entry += COMPLETION)
            expect(entry[COMPLETION - 1] == 0xf1, "each completion's last byte starts as 0xf1");
        expect(is_zero(record), "the record after the completions starts as zero");
        Handle uar = asked.has("external_uar") ? member(asked, "external_uar", "uar", context).handle : nullptr;

        Object queue{"cq", nullptr, {{"context", number(context)}, {"entries", number(entries)}, {"count", count}}};
        ib_uverbs_ex_create_cq core{};
        core.cqe = count - 1, core.comp_channel = -1;
        core.flags = asked.get("cq_overrun", 0) ? IB_UVERBS_CQ_FLAGS_IGNORE_OVERRUN : 0;
        mlx5_ib_create_cq driver{number(entries), number(record), COMPLETION};
        auto response = command<ib_uverbs_ex_create_cq_resp>(queue, IB_USER_VERBS_CMD_CREATE_CQ, core, driver);
        uint32_t cqn = queue.values["cqn"] = response.base.cq_handle;
        Object& made = make("cq", {context, asked.pointer("external_umem"), uar}, queue.values);
        made.release = [=] { command(queue, IB_USER_VERBS_CMD_DESTROY_CQ, ib_uverbs_destroy_cq{0, cqn}); };
        result = made.handle;
    });
}
DESTROYS(doca_verbs_cq_destroy, "cq")

extern "C" void doca_verbs_cq_get_wq(Handle cq, void** entries, uint32_t* count, uint8_t* entry_bytes) {
    getter(__func__, [&] {
        Object& queue = find(cq, "cq");
        out(entries) = queue.pointer("entries"), out(count) = queue.get("count"), out(entry_bytes) = COMPLETION;
    });
}

extern "C" void doca_verbs_cq_get_dbr_addr(Handle cq, uint64_t** doorbell, uint32_t** consumed, uint32_t** armed) {
    getter(__func__, [&] {
        Object& queue = find(cq, "cq");
        out(consumed) = reinterpret_cast<uint32_t*>(queue.get("entries") + queue.get("count") * COMPLETION);
        out(armed) = *consumed + 1;
        out(doorbell) = nullptr;  // for arming, which the stand-in lacks
    });
}

extern "C" uint32_t doca_verbs_cq_get_cqn(Handle cq) {
    uint32_t result = 0;
    getter(__func__, [&] { result = find(cq, "cq").get("cqn"); });
    return result;
}

EXPORT doca_verbs_qp_create(Handle context, Handle attributes, Handle* qp) {
    return call(__func__, [&] {
        Handle& result = out(qp);
        find(context, "context");
        Object& asked = find(attributes, "qp_init_attr");
        note(asked);
        uint32_t sends = asked.get("sq_wr"), receives = asked.get("rq_wr");
        expect(asked.get("external_datapath_en"), "the caller's memory needs the external data path");
        expect(asked.get("qp_type") == 0, "only reliable connections");
        expect(is_power_of_two(sends) && is_power_of_two(receives), "sq_wr and rq_wr are powers of two");
        expect(receives * RECEIVE_ENTRY % SEND_ENTRY == 0, "the send entries would be misaligned");
        expect(asked.get("send_max_sges") == 1 && asked.get("receive_max_sges") == 1, "an entry has one segment");
        uint64_t bytes = receives * RECEIVE_ENTRY + sends * SEND_ENTRY;
        uint8_t* entries = place(asked, "external_umem", context, bytes, PAGE, false);
        uint8_t* record = place(asked, "external_dbr_umem", context, RECORD, RECORD, true);
        expect(is_zero(record), "the doorbell record starts as zero");
        auto* uar = member(asked, "external_uar", "uar", context).pointer<DevxUar>("devx_uar");
        bool no_record = asked.get("send_dbr_mode", 0);
        if (no_record && switched_off("NO_RECORD")) refuse(NOT_SUPPORTED, "the card needs a doorbell record");

        ib_uverbs_ex_create_qp core{};
        core.pd_handle = member(asked, "pd", "pd", context).pointer<IbvDomain>("ibv_pd")->handle;
        core.send_cq_handle = member(asked, "send_cq", "cq", context).get("cqn");
        core.recv_cq_handle = member(asked, "receive_cq", "cq", context).get("cqn");
        core.qp_type = IB_UVERBS_QPT_RC;
        mlx5_ib_create_qp driver{number(entries), number(record), sends, receives, __builtin_ctz(RECEIVE_ENTRY)};
        driver.flags = card::DEVX_QUEUE | (no_record ? card::DEVX_NO_SEND_RECORD : 0);
        driver.bfreg_index = uar->page_id;
        Object queue{"qp", nullptr, {{"context", number(context)}, {"state", 0}, {"entries", number(entries)},
                                     {"sends", sends}, {"receives", receives}, {"record", number(record)}}};
        struct Response {
            ib_uverbs_ex_create_qp_resp core;
            mlx5_ib_create_qp_resp driver;
        };
        auto response = command<Response>(queue, IB_USER_VERBS_CMD_CREATE_QP, core, driver);
        uint32_t qpn = queue.values["qpn"] = response.core.base.qpn;
        queue.values["doorbell"] = number(no_record ? uar->page + response.driver.bfreg_index : uar->doorbell);
        Object& made = make("qp", {context}, queue.values);
        for (auto* field : {"pd", "send_cq", "receive_cq", "external_uar", "external_umem", "external_dbr_umem"})
            made.uses.push_back(asked.pointer(field));
        made.release = [=] { command(queue, IB_USER_VERBS_CMD_DESTROY_QP, ib_uverbs_destroy_qp{0, qpn}); };
        result = made.handle;
    });
}
DESTROYS(doca_verbs_qp_destroy, "qp")

extern "C" void doca_verbs_qp_get_wq(Handle qp, void** send_entries, uint32_t* sends, void** receive_entries,
                                     uint32_t* receives, uint32_t* receive_entry_bytes) {
    getter(__func__, [&] {
        Object& queue = find(qp, "qp");
        out(receive_entries) = queue.pointer("entries"), out(receives) = queue.get("receives");
        out(send_entries) = queue.pointer<uint8_t>("entries") + *receives * RECEIVE_ENTRY;
        out(sends) = queue.get("sends"), out(receive_entry_bytes) = RECEIVE_ENTRY;
    });
}

#define QP_GETTER(Type, name, field) \
    extern "C" Type doca_verbs_qp_get_##name(Handle qp) { \
        Type result{}; \
        getter(__func__, [&] { result = (Type)find(qp, "qp").get(field); }); \
        return result; \
    }
QP_GETTER(uint32_t, qpn, "qpn")
QP_GETTER(void*, dbr_addr, "record")
QP_GETTER(void*, uar_addr, "doorbell")
