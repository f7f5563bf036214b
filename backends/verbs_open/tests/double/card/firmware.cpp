// What Linux's devx.c does around a firmware command, and the objects that it tracks.
#include "firmware.hpp"

#include <rdma/mlx5_user_ioctl_cmds.h>

namespace card {

constexpr Field COMMAND_OPCODE{0, 16}, TUNNEL{0x20, 16}, OBJECT_NUMBER{0x48, 24}, STATUS{0, 8}, SYNDROME{0x20, 32};
constexpr uint32_t HEADER_BYTES = 16;

namespace {

struct Registry {
    std::map<uint16_t, FirmwareCommand> commands;
    std::vector<bool (*)(Mailbox&, uint32_t)> describers;
};

Registry& registry() {
    static Registry& all = *new Registry;
    return all;
}

// Every method has its command and then its answer, after its object's handle if it has one.
uint16_t command_attribute(Role role) {
    return role == Role::GENERAL ? uint16_t(MLX5_IB_ATTR_DEVX_OTHER_CMD_IN)
                                 : uint16_t(MLX5_IB_ATTR_DEVX_OBJ_CREATE_CMD_IN);
}

// A card's syndromes are opaque too, but the same for the same fault.
uint32_t syndrome_of(const char* why) { return (std::hash<std::string>{}(why) & 0xffffff) | 1; }

}  // namespace

uint64_t get(const Bytes& bytes, Field field) {
    uint64_t value = 0;
    for (uint32_t bit = field.offset; bit < field.offset + field.width; bit++)
        value = value << 1 | (bytes.at(bit / 8) >> (7 - bit % 8) & 1);
    return value;
}

void set(Bytes& bytes, Field field, uint64_t value) {
    for (uint32_t bit = field.offset + field.width; bit-- > field.offset; value >>= 1)
        bytes.at(bit / 8) = (bytes.at(bit / 8) & ~(0x80 >> bit % 8)) | (value & 1) << (7 - bit % 8);
}

Firmware::Firmware(std::vector<FirmwareCommand> commands, bool (*describe)(Mailbox&, uint32_t)) {
    for (auto& command : commands) registry().commands[command.opcode] = command;
    if (describe) registry().describers.push_back(describe);
}

bool describe_capabilities(Mailbox& box, uint32_t type) {
    bool known = false;
    for (auto describe : registry().describers) known |= describe(box, type);
    return known;
}

DevxObject& Mailbox::use(uint16_t kind, uint32_t number) {
    for (auto& [handle, other] : the().objects)
        if (other.context == &context && other.kind == kind && other.number == number)
            return object.uses.insert(handle), other;
    throw Refusal{EREMOTEIO, "the command names an object that this context lacks", BAD_RESOURCE};
}

std::optional<FirmwareCommand> firmware_command(Method& method, Role role) {
    if (!method.has(command_attribute(role))) return {};
    Bytes in = method.take(command_attribute(role));
    auto found = registry().commands.find(in.size() < HEADER_BYTES ? 0 : get(in, COMMAND_OPCODE));
    return found == registry().commands.end() ? std::nullopt : std::optional(found->second);
}

void run_firmware(Method& method, Role role) {
    uint16_t question = command_attribute(role), answer = question + 1, handle = MLX5_IB_ATTR_DEVX_OBJ_CREATE_HANDLE;
    Bytes in = method.take(question);
    auto command = firmware_command(method, role);
    if (command) method.line.text("command", command->name);
    method.line.hex("in", in.data(), in.size());
    require(method.context.devx, EINVAL, "the context has no DEVX");
    require(in.size() >= HEADER_BYTES && method[answer].len >= HEADER_BYTES, EINVAL, "a mailbox has no header");
    require(command && command->role == role, EINVAL, "the method does not carry this command");
    require(!get(in, TUNNEL), EINVAL, "no tunnelled commands");

    DevxObject made{&method.context, command->kind};
    bool existing = role == Role::MODIFY || role == Role::QUERY;
    DevxObject& object = existing ? find(the().objects, method[handle].data, method.context) : made;
    Mailbox box{method.context, method.line, in, Bytes(method[answer].len), object};
    if (existing) {
        bool named = command->kind == ALLOC_FLOW_COUNTER || box[OBJECT_NUMBER] == object.number;
        require(object.kind == command->kind && named, EINVAL, "the command names another object");
    }
    try {
        // libmlx5 asks for capabilities as it opens a device, and goes on without them.
        check(!method.context.opened || !is_chosen_to_fail(command->event, command->name), INTERNAL_ERROR,
              "chosen to fail");
        check(in.size() >= command->in_bytes, BAD_INPUT_LENGTH, "the command is too short");
        check(box.out.size() >= command->out_bytes, BAD_OUTPUT_LENGTH, "no room for the answer");
        command->run(box);
    } catch (const Refusal& refusal) {
        Bytes out(box.out.size());
        Status status = refusal.status ? Status(refusal.status) : BAD_PARAMETER;
        set(out, STATUS, status), set(out, SYNDROME, syndrome_of(refusal.why));
        method.line("status", status)("syndrome", syndrome_of(refusal.why));
        method.give(answer, out.data(), out.size());
        throw Refusal{EREMOTEIO, refusal.why};
    }
    if (role == Role::CREATE) {
        set(box.out, OBJECT_NUMBER, made.number);
        method[handle].data = add_object(std::move(made));
    }
    if (role != Role::GENERAL) method.line.hex("out", box.out.data(), box.out.size());
    method.give(answer, box.out.data(), box.out.size());
}

// Their handles are clear of QP numbers, which are the handles of QPs made by verbs.
uint32_t add_object(DevxObject object) {
    uint32_t handle = 1 << 24 | the().next_handle++;
    the().objects[handle] = std::move(object);
    return handle;
}

void remove_object(const Context& context, uint32_t handle) {
    DevxObject& object = find(the().objects, handle, context);
    for (auto& [other, user] : the().objects) require(!user.uses.count(handle), EBUSY, "another object uses it");
    for (auto& [other, flow] : the().flows) require(!flow.uses.count(handle), EBUSY, "a flow uses it");
    if (object.release) object.release();
    the().objects.erase(handle);
}

void destroy_object(Method& method) {
    uint32_t handle = method[MLX5_IB_ATTR_DEVX_OBJ_DESTROY_HANDLE].data;
    DevxObject& object = find(the().objects, handle, method.context);
    if (object.kind == CREATE_QP) log_destruction(*object.queue, method.line);
    remove_object(method.context, handle);
}

}  // namespace card
