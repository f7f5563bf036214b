// DEVX: firmware commands, which a process writes itself and the kernel passes on. Layouts: Linux's mlx5_ifc.h.
#pragma once

#include "commands.hpp"

namespace card {

struct Field {
    uint32_t offset, width;  // in bits, from the first byte's most significant
    constexpr Field operator+(uint32_t base) const { return {offset + base, width}; }
};

uint64_t get(const Bytes&, Field);
void set(Bytes&, Field, uint64_t value);

enum Status : uint8_t {
    INTERNAL_ERROR = 0x01, BAD_OPCODE, BAD_PARAMETER, BAD_RESOURCE = 0x05, BAD_RESOURCE_STATE = 0x09,
    BAD_QP_STATE = 0x10, BAD_INPUT_LENGTH = 0x50, BAD_OUTPUT_LENGTH
};

// The firmware's refusal: EREMOTEIO, with the status and a syndrome in the mailbox.
inline void check(bool condition, Status status, const char* why) {
    if (!condition) throw Refusal{EREMOTEIO, why, status};
}

// Memory of a umem, as the card reaches it.
struct Place {
    uint8_t* bytes;
    bool on_gpu;
};

struct Mailbox {
    Context& context;
    Line& line;
    Bytes in, out;
    DevxObject& object;  // the one that the command modifies or queries, or the one that it is to fill in

    uint64_t operator[](Field field) const { return get(in, field); }
    void give(Field field, uint64_t value) { set(out, field, value); }

    // Each of these refuses what does not exist, and keeps what it finds from being destroyed before `object`.
    DevxObject& use(uint16_t kind, uint32_t number);
    CompletionQueue& use_cq(uint32_t number);
    Place use_ring(uint32_t umem, uint64_t offset, uint64_t length, bool written = false);
    Record use_record(uint32_t umem, uint64_t offset);
};

enum class Role { GENERAL, CREATE, MODIFY, QUERY };  // which of the kernel's methods may carry the command

struct FirmwareCommand {
    uint16_t opcode;
    const char *name, *event;  // for the log
    Role role;
    uint16_t kind;  // of its object: the opcode that creates one. To modify or query, bits 0x48-0x5f must name it
    uint32_t in_bytes, out_bytes;
    void (*run)(Mailbox&);
};

constexpr uint32_t CAPABILITY = 0x80;  // where QUERY_HCA_CAP's answer starts

// A static one adds commands to the firmware. `describe` sets its bits in the capabilities of a type, and says whether
// it knows that type.
struct Firmware {
    Firmware(std::vector<FirmwareCommand>, bool (*describe)(Mailbox&, uint32_t type) = nullptr);
};

constexpr uint16_t CREATE_CQ = 0x400, CREATE_QP = 0x500, ALLOC_FLOW_COUNTER = 0x939, CREATE_UMEM = 0xa08;
constexpr uint32_t EVENT_QUEUE = 7;  // of the one completion vector

// firmware.cpp
void run_firmware(Method&, Role);
void destroy_object(Method&);
uint32_t add_object(DevxObject);
void remove_object(const Context&, uint32_t handle);
std::optional<FirmwareCommand> firmware_command(Method&, Role);
bool describe_capabilities(Mailbox&, uint32_t type);

// A QP's qp_ts_format: 0 is free-running stamps only, 1 real-time only, and 2 both.
inline uint32_t stamp_formats() { return knob("FREE_RUNNING") == "0" ? 1 : knob("REAL_TIME") == "1" ? 2 : 0; }

// umem.cpp
void reg_umem(Method&);
void dereg_umem(Method&);

// devx_events.cpp
void create_event_channel(Method&);
void subscribe_event(Method&);

}  // namespace card
