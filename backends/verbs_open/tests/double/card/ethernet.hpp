// Raw packet queues, the rules that steer frames to them, and the clock that stamps them.
#pragma once

#include "card.hpp"

namespace card {

constexpr uint32_t CLOCK_KHZ = 156'250, ETHERNET_HEADER = 14, VLAN_TAG = 4, L2_INLINE = 18;
constexpr uint32_t SMALLER = 3, CYCLIC_SMALLER = 5;  // conditions of a WAIT entry, from DPDK's mlx5_prm.h

// A port's cable: a packet socket on its interface, open while a queue uses the port.
struct Cable {
    Cable(const Context&, uint32_t port);
    Cable(const Cable&) = delete;
    ~Cable();
    bool send(const Bytes& frame);  // false if it must be tried again
    bool receive(Bytes& frame);
    bool carries(const Bytes& frame) const;

    std::string device, interface;
    uint32_t port;
    int socket = -1;
    uint64_t heard = 0;          // when the last frame taken had arrived
    uint64_t out_of_buffer = 0;  // not yet added to sysfs
};

// cable.cpp
std::shared_ptr<Cable> cable_of(const Context&, uint32_t port);
bool take_frames();
bool has_frames_before(uint64_t time);

// steering.cpp
Headers read_match(const Bytes&);
bool matches(const Flow&, const Headers&);
void steer(Cable&, const Bytes& frame, uint64_t time, bool outgoing);

// raw.cpp
bool advance_raw(QueuePair&);
void receive_frame(QueuePair&, Cable&, const Bytes& frame, uint64_t time);

// clock.cpp
void start_clock();
void stop_clock();
uint32_t clock_features();                             // bits of a new context's comp_mask
const char* ptp_path(const char* path);                // what to open in its place
bool answer_ptp_index(unsigned long request, void* argument);  // if that is what the ioctl asks
void watch_clock_reads(void* ibv_context);
int clock_descriptor();
uint64_t card_time(const timespec& host);
uint64_t read_clock();
uint64_t timestamp(const CompletionQueue&, uint64_t time);

}  // namespace card
