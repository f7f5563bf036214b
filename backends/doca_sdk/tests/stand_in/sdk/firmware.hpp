// Firmware commands, sent through libmlx5's DEVX calls. Fields have the names and places of Linux's mlx5_ifc.h.
#pragma once

#include <cerrno>
#include <cstring>

#include "objects.hpp"

namespace stand_in {

struct Field {
    unsigned offset, width;  // in bits, from the top of the first byte
};

constexpr Field NUMBER_OF_OBJECT{0x48, 24};
constexpr unsigned QPC = 0xc0;  // where a QP's context starts, in its commands and in QUERY_QP's answer

struct Command {
    uint8_t in[272] = {}, out[272] = {};

    explicit Command(uint16_t opcode) { set({0, 16}, opcode); }

    void set(Field field, uint64_t value) {
        for (unsigned bit = 0, at = field.offset + field.width - 1; bit < field.width; bit++, at--)
            in[at / 8] |= (value >> bit & 1) << (7 - at % 8);
    }
    void set_bytes(unsigned offset, const void* bytes, size_t count) { memcpy(in + offset / 8, bytes, count); }

    uint64_t answer(Field field) const {
        uint64_t value = 0;
        for (unsigned at = field.offset; at < field.offset + field.width; at++)
            value = value << 1 | (out[at / 8] >> (7 - at % 8) & 1);
        return value;
    }

    void* create(Handle context) {
        void* opened = find(context, "context").pointer("ibv_context");
        void* made = foreign<void*>(MLX5, "mlx5dv_devx_obj_create", opened, in, sizeof in, out, SHORT);
        if (!made) refuse(DRIVER, strerror(errno));
        return made;
    }
    void modify(const Object& object) { send("mlx5dv_devx_obj_modify", object, sizeof in, SHORT); }
    void query(const Object& object) { send("mlx5dv_devx_obj_query", object, SHORT, sizeof out); }

  private:
    static constexpr size_t SHORT = 16;  // a mailbox with no context in it

    void send(const char* function, const Object& object, size_t asked, size_t answered) {
        set(NUMBER_OF_OBJECT, object.get("qpn"));
        if (int error = foreign<int>(MLX5, function, object.pointer("devx_object"), in, asked, out, answered))
            refuse(DRIVER, strerror(error));
    }
};

inline void destroy_devx_object(void* made) {
    expect(!foreign<int>(MLX5, "mlx5dv_devx_obj_destroy", made), "the firmware's object is still in use", IN_USE);
}

// mlx5dv_init_obj, for the kind of verbs object at that place in struct mlx5dv_obj.
inline void describe(unsigned place, void* object, void* description) {
    void* pairs[16] = {};
    pairs[2 * place] = object, pairs[2 * place + 1] = description;
    if (int error = foreign<int>(MLX5, "mlx5dv_init_obj", pairs, 1ull << place)) refuse(DRIVER, strerror(error));
}

}  // namespace stand_in
