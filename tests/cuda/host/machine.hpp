// What translated PTX runs on. A register is 64 raw bits, and the threads of a block are coroutines.
#include <fenv.h>
#include <stdlib.h>
#include <ucontext.h>

using u8 = unsigned char; using u16 = unsigned short; using u32 = unsigned; using u64 = unsigned long;
using s8 = signed char; using s16 = short; using s32 = int; using s64 = long;
using u128 = unsigned __int128; using s128 = __int128;
using f16 = _Float16; using f32 = float; using f64 = double; using pred = bool;
#define INLINE static inline __attribute__((always_inline))

template <class T> INLINE T as(u64 bits) { T value; __builtin_memcpy(&value, &bits, sizeof value); return value; }
template <class T> INLINE u64 bits_of(T value) { u64 bits = 0; __builtin_memcpy(&bits, &value, sizeof value); return bits; }

struct bf16 {
  u16 top;
  bf16() = default;
  bf16(f32 value) { u32 bits = bits_of(value); top = value != value ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16; }
  operator f32() const { return as<f32>(u32(top) << 16); }
};

template <class T> INLINE T flushed(T value) { return value; }
INLINE f32 flushed(f32 value) { return __builtin_fabsf(value) < __FLT_MIN__ ? __builtin_copysignf(0, value) : value; }
INLINE f32 fused(f32 a, f32 b, f32 c) { return __builtin_fmaf(a, b, c); }
INLINE f64 fused(f64 a, f64 b, f64 c) { return __builtin_fma(a, b, c); }
INLINE u32 permuted(u64 bytes, u32 choice) {
  u32 result = 0;
  for (int i = 0; i < 4; ++i) result |= (bytes >> 8 * (choice >> 4 * i & 7) & 255) << 8 * i;
  return result;
}

// The call keeps the compiler from moving the arithmetic out from between the changes of mode.
template <class F> __attribute__((noipa)) static u64 apart(F compute) { return compute(); }
template <class F> INLINE u64 rounded(int mode, F compute) {
  fesetround(mode);
  const u64 result = apart(compute);
  fesetround(FE_TONEAREST);
  return result;
}

static int misaligned;  // a GPU would fault
template <class T> INLINE char* at(u64 address, int count) { misaligned |= address % (count * sizeof(T)); return (char*)address; }
template <class T> INLINE u64 load(const char* from, int i) { T value; __builtin_memcpy(&value, from + i * sizeof value, sizeof value); return value; }
template <class T> INLINE void store(char* to, int i, T value) { __builtin_memcpy(to + i * sizeof value, &value, sizeof value); }

alignas(64) static char shared_memory[1 << 16];
static u32 R_tid_x, R_ntid_x, R_ctaid_x, R_nctaid_x, running;
static ucontext_t scheduler, threads[1024];
static char stacks[1024][1 << 15];
static void (*kernel)(void**), **arguments;

static void barrier() { swapcontext(&threads[R_tid_x], &scheduler); }
static u64 exchanged(u64 value, u32 apart) {  // all threads of the block take part
  static u64 values[1024];
  values[R_tid_x] = value;
  barrier();
  value = values[R_tid_x ^ apart];
  barrier();
  return value;
}
static void run_thread() { kernel(arguments); --running; }

extern "C" int launch(void (*function)(void**), u32 blocks, u32 width, void** given, bool has_barriers) {
  kernel = function, arguments = given, R_nctaid_x = blocks, R_ntid_x = width, misaligned = 0;
  for (R_ctaid_x = 0; R_ctaid_x < blocks; ++R_ctaid_x) {
    running = width;
    for (R_tid_x = 0; R_tid_x < width; ++R_tid_x) {
      if (!has_barriers) { run_thread(); continue; }
      ucontext_t& thread = threads[R_tid_x];
      getcontext(&thread);
      thread.uc_stack = {stacks[R_tid_x], 0, sizeof stacks[0]};
      thread.uc_link = &scheduler;
      makecontext(&thread, run_thread, 0);
    }
    while (running)
      for (R_tid_x = 0; R_tid_x < width; ++R_tid_x) swapcontext(&scheduler, &threads[R_tid_x]);
  }
  return misaligned;
}
