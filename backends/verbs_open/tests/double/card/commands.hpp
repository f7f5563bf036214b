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

// Runs one command and logs it. Returns 0 or an errno.
template <class Body>
int logged(const std::string& name, Context& context, Body body) {
    Line line(name.c_str());
    line.text("device", context.device);
    int error = 0;
    try {
        fail_if_chosen(name);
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
bool is_bound(const Counters&);

}  // namespace card
