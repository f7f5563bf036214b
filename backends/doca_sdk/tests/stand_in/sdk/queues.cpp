// libdoca_verbs: contexts, domains, congestion groups, and queues in the caller's own memory.
#include "firmware.hpp"

using namespace stand_in;

namespace {

constexpr uint32_t COMPLETION = 64, SEND_ENTRY = 64, RECEIVE_ENTRY = 16, RECORD = 8;

constexpr uint16_t CREATE_CQ = 0x400, CREATE_QP = 0x500;
namespace cq {
constexpr unsigned CQC = 0x80;
constexpr Field DBR_UMEM_VALID{CQC + 0x6, 1}, OI{CQC + 0xe, 1}, DBR_UMEM_ID{CQC + 0x20, 32};
constexpr Field LOG_CQ_SIZE{CQC + 0x63, 5}, UAR_PAGE{CQC + 0x68, 24}, C_EQN{CQC + 0xa0, 32};
constexpr Field DBR_ADDR{CQC + 0x1c0, 64}, UMEM_OFFSET{0x280, 64}, UMEM_ID{0x2c0, 32}, UMEM_VALID{0x2e0, 1};
}  // namespace cq
namespace qp {
constexpr Field PD{QPC + 0x28, 24}, LOG_RQ_SIZE{QPC + 0x49, 4}, LOG_SQ_SIZE{QPC + 0x51, 4}, UAR_PAGE{QPC + 0x68, 24};
constexpr Field SEND_DBR_MODE{QPC + 0x80, 2}, CQN_SND{QPC + 0x3e8, 24}, CQN_RCV{QPC + 0x4e8, 24};
constexpr Field DBR_ADDR{QPC + 0x500, 64}, DBR_UMEM_VALID{QPC + 0x683, 1}, DBR_UMEM_ID{QPC + 0x720, 32};
constexpr Field UMEM_OFFSET{0x800, 64}, UMEM_ID{0x840, 32}, UMEM_VALID{0x860, 1};
}  // namespace qp

bool is_power_of_two(uint64_t count) { return count && !(count & (count - 1)); }

Object& member(const Object& attributes, const char* field, const char* kind, Handle context) {
    Object& object = find(attributes.pointer(field), kind);
    expect(object.pointer("context") == context, std::string("the ") + field + " is another context's");
    return object;
}

struct Place {
    uint64_t umem, offset;
    uint8_t* bytes;
    bool readable;  // by the CPU. The real SDK checks no contents, so a real GPU's go unchecked

    bool is_zero_record() const { return !readable || !memcmp(bytes, "\0\0\0\0\0\0\0", RECORD); }
};

// Where `bytes` begin in one of the umems of `attributes`.
Place place(const Object& attributes, const std::string& field, Handle context, uint64_t bytes, uint64_t alignment) {
    Object& umem = member(attributes, field.c_str(), "umem", context);
    uint64_t offset = attributes.get((field + "_offset").c_str());
    expect(offset % alignment == 0, "the " + field + "'s offset is misaligned");
    expect(offset <= umem.get("size") && bytes <= umem.get("size") - offset, "the " + field + " is too small");
    return {umem.get("id"), offset, umem.pointer<uint8_t>("address") + offset, bool(umem.get("readable"))};
}

}  // namespace

EXPORT doca_verbs_bridge_verbs_context_create(void* device, uint32_t flags, Handle* context) {
    return call(__func__, [&] {
        Handle& result = out(context);
        expect(device && !flags, "a context takes a device and no flags");
        note("device", foreign<const char*>(IBVERBS, "ibv_get_device_name", device));
        if (switched_off("CARD_SUPPORTED")) refuse(NOT_SUPPORTED, "the card is too old");
        if (!getenv("DOUBLE_FABRIC")) refuse(NOT_SUPPORTED, "the stand-in runs only on the ConnectX double");
        uint64_t with_devx[] = {1, 0};  // a mlx5dv_context_attr
        void* opened = foreign<void*>(MLX5, "mlx5dv_open_device", device, with_devx);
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
        bool apart = asked.has("external_dbr_umem");
        uint64_t bytes = count * COMPLETION;
        Place entries = place(asked, "external_umem", context, bytes + (apart ? 0 : RECORD), PAGE);
        Place record = apart ? place(asked, "external_dbr_umem", context, RECORD, RECORD)
                             : Place{entries.umem, entries.offset + bytes, entries.bytes + bytes, entries.readable};
        for (uint64_t last = COMPLETION - 1; entries.readable && last < bytes; last += COMPLETION)
            expect(entries.bytes[last] == 0xf1, "each completion's last byte starts as 0xf1");
        expect(record.is_zero_record(), "a CQ's record starts as zero");
        Object& uar = member(asked, "external_uar", "uar", context);
        uint32_t eqn;
        void* opened = find(context, "context").pointer("ibv_context");
        if (int error = foreign<int>(MLX5, "mlx5dv_devx_query_eqn", opened, 0, &eqn)) refuse(DRIVER, strerror(error));

        using namespace cq;
        Command command(CREATE_CQ);
        command.set(LOG_CQ_SIZE, __builtin_ctz(count)), command.set(OI, asked.get("cq_overrun", 0));
        command.set(UAR_PAGE, uar.pointer<DevxUar>("devx_uar")->page_id), command.set(C_EQN, eqn);
        command.set(UMEM_VALID, 1), command.set(UMEM_ID, entries.umem), command.set(UMEM_OFFSET, entries.offset);
        command.set(DBR_UMEM_VALID, 1), command.set(DBR_UMEM_ID, record.umem), command.set(DBR_ADDR, record.offset);
        void* object = command.create(context);
        Object& made = make("cq", {context, uar.handle, asked.pointer("external_umem")},
                            {{"context", number(context)}, {"entries", number(entries.bytes)}, {"count", count},
                             {"record", number(record.bytes)}, {"cqn", command.answer(NUMBER_OF_OBJECT)}});
        if (apart) made.uses.push_back(asked.pointer("external_dbr_umem"));
        made.release = [object] { destroy_devx_object(object); };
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
        out(consumed) = queue.pointer<uint32_t>("record");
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
        Place entries = place(asked, "external_umem", context, bytes, PAGE);
        Place record = place(asked, "external_dbr_umem", context, RECORD, RECORD);
        expect(record.is_zero_record(), "the doorbell record starts as zero");
        auto* uar = member(asked, "external_uar", "uar", context).pointer<DevxUar>("devx_uar");
        bool no_record = asked.get("send_dbr_mode", 0);
        if (no_record && switched_off("NO_RECORD")) refuse(NOT_SUPPORTED, "the card needs a doorbell record");

        uint32_t pd[4] = {};  // a mlx5dv_pd, which starts with its number
        void* domain = member(asked, "pd", "pd", context).pointer("ibv_pd");
        describe(6, domain, pd);

        using namespace qp;
        Command command(CREATE_QP);
        command.set(PD, pd[0]), command.set(UAR_PAGE, uar->page_id), command.set(SEND_DBR_MODE, no_record);
        command.set(LOG_SQ_SIZE, __builtin_ctz(sends)), command.set(LOG_RQ_SIZE, __builtin_ctz(receives));
        command.set(CQN_SND, member(asked, "send_cq", "cq", context).get("cqn"));
        command.set(CQN_RCV, member(asked, "receive_cq", "cq", context).get("cqn"));
        command.set(UMEM_VALID, 1), command.set(UMEM_ID, entries.umem), command.set(UMEM_OFFSET, entries.offset);
        command.set(DBR_UMEM_VALID, 1), command.set(DBR_UMEM_ID, record.umem), command.set(DBR_ADDR, record.offset);
        void* object = command.create(context);
        uint32_t qpn = command.answer(NUMBER_OF_OBJECT);
        // On a card, a page's QPs with no record share one register. The double needs one for each.
        uint8_t* doorbell = no_record ? uar->page + foreign<uint32_t>(DOUBLE, "double_own_register", qpn) : uar->doorbell;
        Object& made = make("qp", {context},
                            {{"context", number(context)}, {"ibv_pd", number(domain)}, {"devx_object", number(object)},
                             {"qpn", qpn}, {"state", 0}, {"entries", number(entries.bytes)}, {"sends", sends},
                             {"receives", receives}, {"record", number(record.bytes)}, {"doorbell", number(doorbell)}});
        for (auto* field : {"pd", "send_cq", "receive_cq", "external_uar", "external_umem", "external_dbr_umem"})
            made.uses.push_back(asked.pointer(field));
        made.release = [object] { destroy_devx_object(object); };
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
