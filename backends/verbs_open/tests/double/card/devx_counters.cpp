// Flow counters made by DEVX.
#include "firmware.hpp"

namespace card::devx_counters {

constexpr uint32_t FIRST_NUMBER = 0x800000;

static void create(Mailbox& box) {
    uint32_t number = box.object.number = FIRST_NUMBER + the().next_handle++;
    the().counters[number] = {&box.context, {}, 0, 0, true};
    box.object.release = [number] { the().counters.erase(number); };
}

static void query(Mailbox& box) {
    check(box[{0xe0, 32}] == box.object.number, BAD_RESOURCE, "the command names another counter");
    const Counters& counters = the().counters.at(box.object.number);
    box.give({0x80, 64}, counters.packets), box.give({0xc0, 64}, counters.bytes);
}

static Firmware commands({
    {ALLOC_FLOW_COUNTER, "ALLOC_FLOW_COUNTER", "create_devx_counter", Role::CREATE, ALLOC_FLOW_COUNTER, 16, 16, create},
    {0x93b, "QUERY_FLOW_COUNTER", "read_devx_counter", Role::QUERY, ALLOC_FLOW_COUNTER, 32, 32, query},
});

}  // namespace card::devx_counters
