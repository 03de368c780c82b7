// Runs a kernel's blocks and threads, and checks each access to memory and each barrier.

#include <setjmp.h>
#include <ucontext.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <map>
#include <vector>

namespace {

using Address = uint64_t;
using Kernel = void (*)(Address table, uint32_t entries, Address flags);
constexpr uint32_t THREADS = 256;

uint32_t thread, block;
// Of PTX, summed over all threads.
uint64_t instructions = 0;

[[noreturn]] void fault(const char* what, Address address) {
  fprintf(stderr, "fake CUDA: %s at %#llx\n", what, (unsigned long long)address);
  abort();
}

// ---- Global memory ----

std::map<Address, std::vector<char>> allocations;

__attribute__((noinline)) char* resolve(Address address, size_t size, size_t alignment) {
  auto after = allocations.upper_bound(address);
  if (after == allocations.begin() || address + size > (--after)->first + after->second.size()) fault("access out of bounds", address);
  if (address % alignment) fault("misaligned access", address);
  return after->second.data() + (address - after->first);
}

template <class T> T load_global(Address address) {
  T value;
  memcpy(&value, resolve(address, sizeof(T), sizeof(T)), sizeof(T));
  return value;
}

template <class T> void store_global(Address address, T value) { memcpy(resolve(address, sizeof(T), sizeof(T)), &value, sizeof(T)); }

// ---- Shared memory ----

// A phase ends at each barrier. Within one, a byte that a thread writes may be used by no other.
uint64_t phase = 0, first_phase_of_block = 0;
constexpr uint32_t SEVERAL = THREADS;

struct Use {
  uint64_t phase;
  uint32_t thread;
  bool is_by_another_now() const { return phase == ::phase && thread != ::thread; }
};

struct {
  char bytes[48 << 10];
  Use written[48 << 10], read[48 << 10];
  size_t size;
} shared;

// It returns the array's address. A kernel may have one.
uint32_t declare_shared(size_t size) { return shared.size = size, 0; }

__attribute__((noinline)) char* use_shared(uint32_t address, size_t size, bool writes) {
  if (address + size > shared.size) fault("shared access out of bounds", address);
  if (address % size) fault("misaligned shared access", address);
  for (size_t at = address; at < address + size; at++) {
    Use &written = shared.written[at], &read = shared.read[at];
    if (written.is_by_another_now() || (writes && read.is_by_another_now())) fault("a race in shared memory", at);
    if (!writes && written.phase < first_phase_of_block) fault("a read of shared memory that this block has not written", at);
    if (writes) written = {phase, thread};
    else read = {phase, read.is_by_another_now() ? SEVERAL : thread};
  }
  return shared.bytes + address;
}

template <class T> T load_shared(uint32_t address) {
  T value;
  memcpy(&value, use_shared(address, sizeof(T), false), sizeof(T));
  return value;
}

template <class T> void store_shared(uint32_t address, T value) { memcpy(use_shared(address, sizeof(T), true), &value, sizeof(T)); }

// ---- Threads. They are fibers, each run as far as its next barrier in turn. ----

constexpr int FINISHED = 0;

struct Fiber {
  jmp_buf resume;
  int waits_at;  // A barrier's line in the PTX, or FINISHED.
  char stack[64 << 10];
} fibers[THREADS];
jmp_buf scheduler;
std::function<void()> kernel_call;

void barrier(int line) {
  fibers[thread].waits_at = line;
  if (!_setjmp(fibers[thread].resume)) _longjmp(scheduler, 1);
}

void fiber_main() {
  for (;;) {
    barrier(FINISHED);
    kernel_call();
  }
}

void resume_fiber() {
  if (!_setjmp(scheduler)) _longjmp(fibers[thread].resume, 1);
}

void start_fiber() {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {fibers[thread].stack, 0, sizeof(Fiber::stack)};
  makecontext(&context, fiber_main, 0);
  if (!_setjmp(scheduler)) setcontext(&context);
}

void run_grid(Kernel kernel, uint32_t blocks, Address table, uint32_t entries, Address flags) {
  static bool are_started = false;
  for (thread = 0; !are_started && thread < THREADS; thread++) start_fiber();
  are_started = true;
  kernel_call = [=] { kernel(table, entries, flags); };
  // Backwards, since nothing may depend on the order.
  for (block = blocks; block-- > 0;) {
    first_phase_of_block = phase + 1;
    do {
      phase++;
      for (thread = THREADS; thread-- > 0;) resume_fiber();
      for (const Fiber& fiber : fibers) {
        if (fiber.waits_at != fibers[0].waits_at) fault("a barrier that only some threads reach", block);
      }
    } while (fibers[0].waits_at != FINISHED);
  }
}

}  // namespace
