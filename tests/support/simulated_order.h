// The simulated device's memory and streams, and the rules of what is ordered before what. No tensors here.
//
// Note [Clocks]. Kernels run at once, in the order of their launch. A GPU promises less, so each stream keeps a
// clock: for every stream, the number of its launches known to come earlier. Waits merge clocks, and the host has one
// too. Two launches that touch the same bytes, one of them writing, race unless a clock orders them.
//
// Note [Poison]. The loser of a race gets bytes of 0xFF, which are NaN in every floating type. So does new memory.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <utility>
#include <vector>

namespace sim {

using Clock = std::map<int64_t, int64_t>;
using Lock = std::lock_guard<std::recursive_mutex>;

struct Range {
  char *begin = nullptr, *end = nullptr;
  size_t size() const { return end > begin ? end - begin : 0; }
  Range operator&(const Range& other) const { return {std::max(begin, other.begin), std::min(end, other.end)}; }
  bool covers(const Range& other) const { return begin <= other.begin && other.end <= end; }
  void poison() const { std::memset(begin, 0xFF, size()); }
};

struct Launch {
  int64_t stream, time;
  const char* name;
};

struct Access {
  Launch launch;
  Range range;
  bool writes;
};

// Device or pinned memory. Work in flight holds the block and never the storage, whose use count stays as on the CPU.
struct Block {
  explicit Block(size_t bytes) : size(bytes), data(static_cast<char*>(std::aligned_alloc(64, bytes / 64 * 64 + 64))) {
    if (!data) throw std::bad_alloc();
    all().poison();
  }
  Block(char* borrowed, size_t bytes) : size(bytes), data(borrowed), owns_data(false) {}
  ~Block() {
    if (owns_data) std::free(data);
  }
  Range all() const { return {data, data + size}; }

  const size_t size;
  char* const data;
  const bool owns_data = true;  // false for host memory that was pinned where it lies
  int64_t home = 0;            // the stream that allocated it, and that may have it again once it is freed
  std::set<int64_t> recorded;  // by record_stream
  std::vector<Access> accesses;
};

// A non-blocking copy between pinned memory and the device, for which the host has not waited yet.
struct Copy {
  Launch launch;
  bool upload;
  std::shared_ptr<Block> host_block, device_block;
  Range host, device;
  std::vector<char> bytes;  // what an upload read, or what a download will write
  bool used = false;        // a kernel has touched the upload's target
};

struct Counters {
  int64_t allocated, peak, limit, pinned, allocations, pinned_allocations, host_to_device, device_to_host,
      pageable_copies, synchronizations;
};

class Machine {
 public:
  std::recursive_mutex mutex;
  Counters counters{};
  std::string races;
  std::map<const char*, std::weak_ptr<Block>> pinned, on_device;  // by address
  int64_t streams = 0, launches = 0;

  const Clock& clock(int64_t stream) { return clocks_[stream]; }
  void wait(int64_t stream, const Clock& event) { merge(clocks_[stream], event); }
  Launch launch(int64_t stream, const char* name) {
    launches++;
    return {stream, ++clocks_[stream][stream], name};
  }

  bool host_knows(const Clock& event) {
    return std::all_of(event.begin(), event.end(), [&](auto& entry) { return entry.second <= host_[entry.first]; });
  }

  void host_learns(const Clock& event) {
    merge(host_, event);
    finish([&](const Copy& copy) { return done(copy.launch); });
  }

  Clock everything() {
    Clock all;
    for (auto& entry : clocks_) merge(all, entry.second);
    return all;
  }

  // Notes an access, and returns the bytes for which it races.
  std::vector<Range> touch(Block& block, const Access& now) {
    std::vector<Range> lost;
    for (auto& old : block.accesses) {
      Range both = old.range & now.range;
      if (both.size() && (old.writes || now.writes) && !ordered(old.launch, now.launch.stream)) {
        report(describe(now.launch) + (now.writes ? " writes" : " reads") + " memory without waiting for " +
               describe(old.launch));
        lost.push_back(both);
      }
    }
    for (auto& copy : copies_) {
      if (!(copy.device & now.range).size()) continue;
      if (copy.upload && !std::exchange(copy.used, true)) check_source(copy);
      if (!copy.upload && now.writes && !ordered(copy.launch, now.launch.stream)) spoil(copy);
    }
    std::erase_if(block.accesses, [&](const Access& old) {
      bool replaced = old.launch.stream == now.launch.stream && now.range.covers(old.range) && now.writes >= old.writes;
      return replaced || done(old.launch);
    });
    block.accesses.push_back(now);
    return lost;
  }

  // A copy is about to use `host`. Earlier ones over the same bytes take effect first, or race with it.
  void touch_host(const Range& host, const Launch& now, bool writes) {
    auto meets = [&](const Copy& copy) { return (copy.host & host).size() && (writes || !copy.upload); };
    for (auto& copy : copies_) {
      if (meets(copy) && !ordered(copy.launch, now.stream)) {
        report(describe(now) + " uses host memory without waiting for " + describe(copy.launch));
      }
    }
    finish([&](const Copy& copy) { return meets(copy) && ordered(copy.launch, now.stream); });
  }

  void defer(Copy copy) {
    copy.bytes.assign(copy.host.begin, copy.host.end);
    if (!copy.upload) copy.host.poison();
    copies_.push_back(std::move(copy));
  }

  // As with CUDA's caching allocator, a new block may be one that its stream has freed and is still working on.
  void adopt(Block& block, int64_t stream) {
    block.home = stream;
    if (int64_t time = last_free_[stream]) {
      block.accesses.push_back({{stream, time, "the previous user of newly allocated memory"}, block.all(), true});
    }
    for (auto& access : std::exchange(abandoned_[stream], {})) {
      if (ordered(access.launch, stream)) continue;
      report("memory was freed, without record_stream or a wait, while in use by " + describe(access.launch));
      for (auto& copy : copies_) {
        if (!copy.upload && (copy.device & access.range).size()) spoil(copy);
      }
    }
  }

  void release(Block& block) {
    last_free_[block.home] = clocks_[block.home][block.home];
    for (auto& access : block.accesses) {
      if (!ordered(access.launch, block.home) && !block.recorded.count(access.launch.stream)) {
        abandoned_[block.home].push_back(access);
      }
    }
  }

 private:
  static void merge(Clock& into, const Clock& other) {
    for (auto& [stream, time] : other) into[stream] = std::max(into[stream], time);
  }

  static std::string describe(const Launch& launch) {
    return std::string(launch.name) + " on stream " + std::to_string(launch.stream);
  }

  static void spoil(Copy& download) { std::fill(download.bytes.begin(), download.bytes.end(), char(0xFF)); }
  bool done(const Launch& launch) { return launch.time <= host_[launch.stream]; }
  bool ordered(const Launch& old, int64_t stream) { return old.time <= clocks_[stream][old.stream] || done(old); }

  void report(const std::string& race) {
    if (races.find(race + "\n") == std::string::npos) races += race + "\n";
  }

  void check_source(Copy& upload) {
    if (!std::memcmp(upload.host.begin, upload.bytes.data(), upload.bytes.size())) return;
    report("the host changed the source of " + describe(upload.launch) + " without waiting for it");
    upload.device.poison();
  }

  template <typename Test>
  void finish(Test chosen) {
    std::erase_if(copies_, [&](Copy& copy) {
      if (!chosen(copy)) return false;
      if (copy.upload) {
        check_source(copy);
      } else {
        std::memcpy(copy.host.begin, copy.bytes.data(), copy.bytes.size());
      }
      return true;
    });
  }

  Clock host_, last_free_;
  std::map<int64_t, Clock> clocks_;
  std::map<int64_t, std::vector<Access>> abandoned_;
  std::vector<Copy> copies_;
};

}  // namespace sim
