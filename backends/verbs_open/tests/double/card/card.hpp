// A ConnectX and its kernel driver, as libibverbs and libmlx5 see them. It shares no code with the product.
#pragma once

#include <endian.h>
#include <rdma/ib_user_ioctl_verbs.h>
#include <rdma/ib_user_verbs.h>
#include <rdma/rdma_user_ioctl_cmds.h>

#include <array>
#include <cerrno>
#include <cstdint>
#include <cstring>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

namespace card {

using Bytes = std::vector<uint8_t>;
using Gid = std::array<uint8_t, 16>;

constexpr uint32_t PAGE = 4096, BLOCK = 64, MAX_RING = 32768, MAX_READS = 16, MAX_MESSAGE = 1u << 30;
constexpr uint32_t NUMBERS_PER_STATION = 4096;  // a queue's number is its process's station, then 12 bits
constexpr uint32_t FIRST_UAR_PAGE = 9 << 16;    // in the device's file, clear of the clock's pages
constexpr uint32_t FIRST_UDP_PORT = 0xc000;     // of RoCE v2's source ports

enum State : uint8_t { RESET, INIT, RTR, RTS, ERROR = 6 };
enum Event : uint32_t { CQ_ERROR, QP_FATAL, QP_REQUEST_ERROR, QP_ACCESS_ERROR, PORT_ACTIVE = 9, PORT_ERROR };
enum Opcode : uint8_t {
    NOP = 0x00, WRITE = 0x08, WRITE_IMM, SEND, SEND_IMM, WAIT = 0x0f, READ, COMPARE_SWAP, FETCH_ADD, DUMP = 0x23
};
enum Syndrome : uint8_t {
    OK = 0x00, LOCAL_LENGTH, LOCAL_OPERATION, LOCAL_PROTECTION = 0x04, FLUSHED, BAD_RESPONSE = 0x10,
    REMOTE_REQUEST = 0x12, REMOTE_ACCESS, REMOTE_OPERATION, RETRIES, RNR_RETRIES
};

inline uint32_t big32(const uint8_t* at) { uint32_t v; memcpy(&v, at, 4); return be32toh(v); }
inline uint64_t big64(const uint8_t* at) { uint64_t v; memcpy(&v, at, 8); return be64toh(v); }
inline void put32(uint8_t* at, uint32_t v) { v = htobe32(v); memcpy(at, &v, 4); }
inline void put64(uint8_t* at, uint64_t v) { v = htobe64(v); memcpy(at, &v, 8); }

// A doorbell record: two words, which only DEVX can place in GPU memory.
struct Record {
    uint32_t* words;
    bool on_gpu;
    Record operator+(int count) const { return {words + count, on_gpu}; }
};
uint32_t read_record(Record);

// Thrown by a command, and handed to the library as errno.
struct Refusal {
    int error;
    const char* why;
    uint8_t status = 0;  // if the firmware refused
};
inline void require(bool condition, int error, const char* why) {
    if (!condition) throw Refusal{error, why};
}

// One JSON line of the log.
class Line {
  public:
    explicit Line(const char* event);
    Line& operator()(const char* key, int64_t value);
    Line& text(const char* key, const std::string& value);
    Line& hex(const char* key, const void* bytes, size_t count);
    void write();

  private:
    std::string json;
};

// A descriptor from which the library reads fixed-size events, each of which starts with its object's handle.
class Events {
  public:
    explicit Events(size_t event_bytes);
    Events(const Events&) = delete;
    ~Events();
    int open() const;
    void post(uint64_t object, uint32_t type = 0);
    void post_bytes(const void* event);
    uint32_t withdraw(uint64_t object);  // drops its unread events, and returns how many were read

  private:
    size_t event_bytes;
    int ends[2];
    std::map<uint64_t, uint32_t> posted;
};

struct Port {
    uint8_t state, active_mtu;
    bool ethernet;
    uint16_t lid;
    uint32_t gids, pkeys;
};

struct Context {
    bool devx = false, opened = false;  // libmlx5 has done what it does to open a device
    int fd;
    std::string device;
    std::vector<uint8_t> port_states;
    bool ethernet = false, plugged_in = false;  // of any port
    Events events{sizeof(ib_uverbs_async_event_desc)};
};

struct Domain {
    Context* context;
};

struct Region {
    Context* context;
    uint32_t domain, access;
    uint64_t iova, address, length;
    bool on_gpu;
};

struct Umem : Region {
    uint64_t page_size;
};

struct Page {  // a UAR
    Context* context;
    int fd;  // until the library maps it
    uint8_t* bytes;
    std::vector<struct QueuePair*> queues;
    std::set<uint32_t> numbers;  // of those queues, and of destroyed ones
    bool needs_sweep = false;
    uint64_t next_sweep = 0;
};

struct CompletionQueue {
    Context* context;
    uint64_t user_handle;
    uint8_t* entries;
    Record record;
    uint32_t count, entry_bytes;
    bool ignore_overrun, real_time, collapsed, entries_on_gpu;
    std::shared_ptr<Events> channel;
    uint32_t produced = 0, consumed = 0;  // the latter as last read from the record
    int fired = -1;  // the arming sequence number that last raised an event
    bool overrun = false;
};

// Where a queue's packets come from and go to.
struct Path {
    Gid source, destination;
    uint16_t source_lid, destination_lid, pkey;
    uint8_t gid_type, mtu, port_mtu;
    bool global, wrong_mac;
};

// The part of a message that crosses the wire at once.
struct Piece {
    uint64_t address, operand, compare;
    uint32_t key, psn, total, offset, length, immediate;
    uint8_t opcode;
    bool last() const { return offset + length == total; }
};

struct Segment {
    uint32_t length, key;
    uint64_t address;
};

// A send entry, parsed.
struct Work {
    Piece message{};
    uint32_t blocks = 1;
    uint8_t flags = 0;
    Syndrome fault = OK;
    Bytes inlined;
    std::vector<Segment> segments;
};

// Posted entries that have been read ahead from GPU memory.
struct Fetched {
    uint32_t first;
    Bytes entries;
};

// All that a move to RESET clears.
struct Progress {
    ib_uverbs_modify_qp attributes{};
    Path path{};
    Bytes held;  // the QP context of one made by DEVX, at its place in a command
    uint32_t max_message = MAX_MESSAGE;
    uint32_t announced = 0;                          // the furthest that a doorbell has reached
    bool maybe_rung = false;                         // by a doorbell that another hid
    uint32_t rung = 0, completed = 0, received = 0;  // blocks, blocks and receive entries
    uint32_t receives_recorded = 0;                  // as last read from the record
    mutable Fetched sends, receives;
    uint32_t offset = 0;                             // acknowledged bytes of the oldest entry
    uint32_t timeouts = 0, refusals = 0;
    uint64_t resume_at = 0, awaited = 0;  // a time, and the serial of the request in flight
    std::vector<std::pair<Work, Piece>> in_flight;
    std::shared_ptr<struct Cable> cable;  // of a raw packet queue
};

struct QueuePair : Progress {
    Context* context;
    uint64_t user_handle;
    uint32_t number, user_index, domain, page;
    CompletionQueue *send_cq, *receive_cq;
    uint8_t *send_ring, *receive_ring;
    Record record;
    uint32_t send_blocks, receive_count, receive_shift;
    bool scatter_to_cqe, scatter_fetches, entries_on_gpu, raw, waits_on_time, atomics;
    Bytes created;  // its CREATE_QP
    uint32_t min_inline;
    std::optional<uint32_t> own_register;  // its offset in the page, if the queue has no send record
    ib_uverbs_qp_cap capacity;
    State state = RESET;
};

struct Counters {
    Context* context;
    std::vector<std::pair<uint32_t, bool>> points;  // an index, and whether it counts bytes
    uint64_t packets, bytes;
    bool devx;
};

// What the card can match in a frame, in network order.
struct Headers {
    uint8_t macs[12], customer_tag, service_tag, first_tag[2], ethertype[2];
    uint8_t ip_version, traffic_class, protocol, flow_label[4], source[16], destination[16];
    uint8_t source_port[2], destination_port[2];
};

struct Matcher {
    Context* context;
    int table;
    Headers mask;
};

struct Flow {
    Context* context;
    QueuePair* queue;
    int table;
    bool passes_on, drops;
    Headers value, mask;
    Counters* counters;
    std::shared_ptr<Cable> cable;
    Matcher* matcher;
    std::set<uint32_t> uses;  // handles of DEVX objects
};

struct Subscription {
    uint16_t type;
    uint64_t cookie;
    std::weak_ptr<Events> channel;
};

struct DevxObject {
    Context* context;
    uint16_t kind;  // the opcode that created it
    uint32_t number;
    std::function<void()> release;  // frees what the card keeps for it
    QueuePair* queue;               // that it is, or that a flow to it feeds
    std::set<uint32_t> uses;        // handles of the objects that must outlive it
    std::vector<Subscription> subscriptions;
};

// Everything in this process, by handle. Commands and the engine take turns under `lock`.
struct Card {
    std::mutex lock;
    std::map<int, Context> contexts;
    std::map<int, std::shared_ptr<Events>> channels;
    std::map<uint32_t, Domain> domains;
    std::map<uint32_t, Region> regions;  // the handle is also both keys
    std::map<uint32_t, Page> pages;
    std::map<uint32_t, CompletionQueue> cqs;
    std::map<uint32_t, QueuePair> qps;  // the handle is also the number
    std::map<uint32_t, Flow> flows;
    std::map<uint32_t, Counters> counters;
    std::map<uint32_t, Matcher> matchers;
    std::map<uint32_t, DevxObject> objects;
    std::map<uint32_t, Umem> umems;      // by number
    std::map<uint32_t, Domain> handles;  // address handles
    uint32_t next_handle = 1;
    bool trace = false;
};
Card& the();

template <class Object>
bool has(const std::map<uint32_t, Object>& objects, uint32_t handle, const Context& context) {
    auto found = objects.find(handle);
    return found != objects.end() && found->second.context == &context;
}

template <class Object>
Object& find(std::map<uint32_t, Object>& objects, uint32_t handle, const Context& context) {
    require(has(objects, handle, context), EINVAL, "no such object in this context");
    return objects.at(handle);
}

// log.cpp
std::string knob(const char* name);
bool is_chosen_to_fail(const std::string& event, const std::string& firmware_command = "");
Line& add_record(Line&, const QueuePair&);
void add_live_counts(Line& line, const Context* only = nullptr);

// ports.cpp
std::string device_of(const std::string& node);
uint8_t port_count(const Context&);
uint8_t port_state(const Context&, uint32_t port);
Port read_port(const Context&, uint32_t port);
std::optional<ib_uverbs_gid_entry> read_gid(const Context&, uint32_t port, uint32_t index);
uint16_t read_pkey(const Context&, uint32_t port, uint32_t index);
uint64_t read_guid(const Context&);
std::string interface_of(const Context&, uint32_t port);
void add_to_counter(const std::string& device, uint32_t port, const char* name, uint64_t count);

// memory.cpp, gpu.cpp
void pin(uint64_t address, uint64_t length, bool writable);
void pin_region(Region&, bool dmabuf, Line&);
uint32_t add_region(Region, bool dmabuf, Line&);
const Region* permitted(const QueuePair&, uint32_t key, uint64_t iova, uint64_t length, uint32_t access);
void read_region(const Region&, uint64_t iova, void* to, size_t length);  // like gather, it needs finish_reads
void write_region(const Region&, uint64_t iova, const void* from, size_t length);
bool permitted(const QueuePair&, const std::vector<Segment>&, uint32_t access);
bool gather(const QueuePair&, const std::vector<Segment>&, uint32_t offset, uint8_t* to, uint32_t length);
bool scatter(const QueuePair&, const std::vector<Segment>&, uint32_t offset, const uint8_t* from, uint32_t length);
void read_send_block(const QueuePair&, uint32_t index, uint8_t* to);
void read_receive(const QueuePair&, uint8_t* to);  // the oldest
uint16_t posted_receives(QueuePair&);
bool is_gpu_memory(uint64_t address);
void prepare_gpu(uint64_t address);
void start_read(void* to, uint64_t from, size_t length);  // `to` is filled by either of the last two
void start_write(uint64_t to, const void* from, size_t length);
void finish_reads();
void finish_copies();  // before anything that could show that a write has happened

// exports.cpp
std::optional<uint64_t> exported_address(int fd);
void check_dmabuf(int fd, uint64_t offset, uint64_t length);
void note_uar(const void* view);
bool is_pretended(uint64_t address);

// data_direct.cpp
void* data_direct_function(const char* name);  // or null
void check_data_direct(uint64_t iova, Line&);

// queues.cpp, transitions.cpp
QueuePair& add_queue(const QueuePair&);  // gives it a number, and its place on its page
uint32_t unused_register(const Page&);
void remove_queue(QueuePair&);
void enter(QueuePair&, State);

// completions.cpp, devx_events.cpp
void post_devx_event(const QueuePair*, const CompletionQueue*, Event);  // of whichever is not null
bool is_scattered(const QueuePair&, const Work&);
void complete_send(QueuePair&, const Work&, Syndrome, const uint8_t* scattered = nullptr);
void complete_receive(QueuePair&, const Piece&, Syndrome, const uint8_t* scattered = nullptr);
void complete_frame(QueuePair&, uint32_t length, uint64_t time, Syndrome);
void fail(QueuePair&, const char* why, std::optional<Event> = {});
void notify(CompletionQueue&);

// engine.cpp, doorbells.cpp
uint64_t now();
std::unique_lock<std::mutex> take_turn();
void take_doorbells(bool all);  // unless `all`, those that may be hidden can wait a little
void start_engine();
void stop_engine();

}  // namespace card
