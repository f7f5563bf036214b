// libdoca_verbs: the objects that only hold values. What must be set is checked where they are used.
#include <cstring>

#include "objects.hpp"

using namespace stand_in;

#define ATTRIBUTES(kind) \
    EXPORT doca_verbs_##kind##_create(Handle* attributes) { \
        return call(__func__, [&] { \
            Handle& result = out(attributes); \
            result = make(#kind).handle; \
        }); \
    } \
    DESTROYS(doca_verbs_##kind##_destroy, #kind)

#define NUMBER(kind, field, Type, most) \
    EXPORT doca_verbs_##kind##_set_##field(Handle attributes, Type value) { \
        return call(__func__, [&] { \
            note("value", value); \
            expect(uint64_t(value) <= most, #field " is at most " #most); \
            find(attributes, #kind).values[#field] = value; \
        }); \
    }

#define OBJECT(kind, field, of) \
    EXPORT doca_verbs_##kind##_set_##field(Handle attributes, Handle value) { \
        return call(__func__, [&] { find(attributes, #kind).values[#field] = number(find(value, of).handle); }); \
    }

#define MEMORY(kind, field) \
    EXPORT doca_verbs_##kind##_set_##field(Handle attributes, Handle umem, uint64_t offset) { \
        return call(__func__, [&] { \
            find(attributes, #kind).values[#field] = number(find(umem, "umem").handle); \
            find(attributes, #kind).values[#field "_offset"] = offset; \
        }); \
    }

using Enum = unsigned;

ATTRIBUTES(cq_attr)
NUMBER(cq_attr, external_datapath_en, uint8_t, 1)
NUMBER(cq_attr, cq_size, uint32_t, 4194304)
NUMBER(cq_attr, cq_overrun, uint8_t, 1)
OBJECT(cq_attr, external_uar, "uar")
MEMORY(cq_attr, external_umem)
MEMORY(cq_attr, external_dbr_umem)

ATTRIBUTES(qp_init_attr)
NUMBER(qp_init_attr, external_datapath_en, uint8_t, 1)
NUMBER(qp_init_attr, sq_wr, uint32_t, 32768)
NUMBER(qp_init_attr, rq_wr, uint32_t, 32768)
NUMBER(qp_init_attr, send_max_sges, uint32_t, 30)
NUMBER(qp_init_attr, receive_max_sges, uint32_t, 30)
NUMBER(qp_init_attr, qp_type, uint32_t, 1)
NUMBER(qp_init_attr, send_dbr_mode, Enum, 1)
NUMBER(qp_init_attr, ordering_semantic, Enum, 2)
OBJECT(qp_init_attr, pd, "pd")
OBJECT(qp_init_attr, send_cq, "cq")
OBJECT(qp_init_attr, receive_cq, "cq")
OBJECT(qp_init_attr, external_uar, "uar")
MEMORY(qp_init_attr, external_umem)
MEMORY(qp_init_attr, external_dbr_umem)

ATTRIBUTES(qp_attr)
NUMBER(qp_attr, next_state, Enum, 4)
NUMBER(qp_attr, atomic_mode, Enum, 8)
NUMBER(qp_attr, path_mtu, Enum, 4)
NUMBER(qp_attr, rq_psn, uint32_t, 0xffffff)
NUMBER(qp_attr, sq_psn, uint32_t, 0xffffff)
NUMBER(qp_attr, dest_qp_num, uint32_t, 0xffffff)
NUMBER(qp_attr, allow_remote_write, int, 1)
NUMBER(qp_attr, allow_remote_read, int, 1)
NUMBER(qp_attr, max_rd_atomic, uint8_t, 16)
NUMBER(qp_attr, max_dest_rd_atomic, uint8_t, 16)
NUMBER(qp_attr, pkey_index, uint16_t, 127)
NUMBER(qp_attr, port_num, uint16_t, 255)
NUMBER(qp_attr, ack_timeout, uint16_t, 31)
NUMBER(qp_attr, retry_cnt, uint16_t, 7)
NUMBER(qp_attr, rnr_retry, uint16_t, 7)
NUMBER(qp_attr, min_rnr_timer, uint16_t, 31)
OBJECT(qp_attr, ah_attr, "ah_attr")
OBJECT(qp_attr, cc_group, "cc_group")

EXPORT doca_verbs_ah_attr_create(Handle context, Handle* attributes) {
    return call(__func__, [&] {
        Handle& result = out(attributes);
        result = make("ah_attr", {find(context, "context").handle}).handle;
    });
}
DESTROYS(doca_verbs_ah_attr_destroy, "ah_attr")
NUMBER(ah_attr, addr_type, Enum, 3)
NUMBER(ah_attr, sgid_index, uint8_t, 255)
NUMBER(ah_attr, hop_limit, uint8_t, 255)
NUMBER(ah_attr, dlid, uint32_t, 0xffff)
NUMBER(ah_attr, udp_sport, uint16_t, 0xffff)
NUMBER(ah_attr, sl, uint8_t, 15)
NUMBER(ah_attr, traffic_class, uint8_t, 255)

struct doca_verbs_gid {
    uint8_t raw[16];
};

EXPORT doca_verbs_ah_attr_set_gid(Handle attributes, doca_verbs_gid gid) {
    return call(__func__, [&] {
        auto& values = find(attributes, "ah_attr").values;
        memcpy(&values["gid_prefix"], gid.raw, 8);
        memcpy(&values["gid_interface"], gid.raw + 8, 8);
    });
}

ATTRIBUTES(cc_group_attr)

EXPORT doca_verbs_cc_group_attr_set_hint(Handle attributes, const void* hint, size_t size) {
    return call(__func__, [&] {
        expect(hint && size && size <= PAGE, "a hint has some bytes");
        std::string digits;
        for (size_t i = 0; i < size; i++)
            for (int shift : {4, 0}) digits += "0123456789abcdef"[static_cast<const uint8_t*>(hint)[i] >> shift & 15];
        note("hint", digits);
        find(attributes, "cc_group_attr").values["hint_bytes"] = size;
    });
}
