// The kernel's two interfaces: commands by write(2), and methods by ioctl(2).
#pragma once

#include <algorithm>

#include "card.hpp"

namespace card {

// The two halves of a command. In each, the driver's struct follows the core's.
struct Call {
    Context& context;
    bool extended;
    const uint8_t* in;
    size_t in_bytes;
    uint8_t* out;
    size_t out_bytes;
    Line& line;

    // An older library sends, and has room for, less than these headers declare.
    template <class T>
    T take() {
        T value{};
        size_t count = std::min(sizeof value, in_bytes);
        memcpy(&value, in, count);
        in += count, in_bytes -= count;
        return value;
    }
    template <class T>
    void give(const T& value) {
        size_t count = std::min(sizeof value, out_bytes);
        if (count) memcpy(out, &value, count);
        out += count, out_bytes -= count;
    }
};

struct Method {
    Context& context;
    ib_uverbs_ioctl_hdr& header;
    Line& line;

    bool has(uint16_t id) const {
        return std::any_of(header.attrs, header.attrs + header.num_attrs, [&](auto& one) { return one.attr_id == id; });
    }
    ib_uverbs_attr& operator[](uint16_t id) {
        for (uint16_t i = 0; i < header.num_attrs; i++)
            if (header.attrs[i].attr_id == id) return header.attrs[i];
        throw Refusal{EINVAL, "an attribute is missing"};
    }
    // Up to eight bytes travel in the attribute itself.
    Bytes take(uint16_t id) {
        ib_uverbs_attr& attribute = (*this)[id];
        auto* bytes =
            reinterpret_cast<const uint8_t*>(attribute.len <= 8 ? uintptr_t(&attribute.data) : attribute.data);
        return {bytes, bytes + attribute.len};
    }
    void give(uint16_t id, const void* bytes, size_t count) {
        ib_uverbs_attr& attribute = (*this)[id];
        memset(reinterpret_cast<void*>(attribute.data), 0, attribute.len);
        memcpy(reinterpret_cast<void*>(attribute.data), bytes, std::min<size_t>(count, attribute.len));
        attribute.flags |= UVERBS_ATTR_F_VALID_OUTPUT;
    }
    template <class T>
    void give(uint16_t id, const T& value) {
        give(id, &value, sizeof value);
    }
};

// Runs one command and logs it. Returns 0 or an errno.
template <class Body>
int logged(const std::string& name, Context& context, Body body, bool spared = false) {
    Line line(name.c_str());
    line.text("device", context.device);
    int error = 0;
    try {
        require(spared || !is_chosen_to_fail(name), EIO, "chosen to fail");
        body(line);
    } catch (const Refusal& refusal) {
        error = refusal.error;
        line.text("why", refusal.why);
    }
    add_live_counts(line("errno", error));
    line.write();
    return error;
}

int run_command(Context&, const uint8_t* bytes, size_t count);
int run_method(Context&, ib_uverbs_ioctl_hdr&);
void watch_descriptor(int fd);
void release_page(uint32_t handle);

void create_cq(Call&);
void destroy_cq(Call&);
void create_qp(Call&);
void destroy_qp(Call&);
void modify_qp(Call&);
void query_qp(Call&);
void create_flow(Call&);
void destroy_flow(Call&);
void log_destruction(const QueuePair&, Line&);
void log_route(Line&, const ib_uverbs_qp_dest&);
Path resolve(const Context&, const ib_uverbs_modify_qp&);
uint64_t mac_of(const uint8_t* gid);
uint32_t ece_options();
uint32_t accept_ece(uint32_t asked, Line&);
void create_ah(Call&);
void destroy_ah(Call&);
bool is_bound(const Counters&);

}  // namespace card
