// A model of AMX for CPUs that have AVX-512 and no tiles. Loaded with LD_PRELOAD, it grants the
// request for the tiles, and carries out each instruction that the CPU refuses. So the library
// runs as it ships. Whatever would fault on real hardware aborts here.
#include <cpuid.h>
#include <dlfcn.h>
#include <signal.h>
#include <sys/syscall.h>
#include <ucontext.h>
#include <xmmintrin.h>

#include <atomic>
#include <bit>
#include <cstdarg>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>

namespace {

struct Configuration {
  uint8_t palette, start_row, reserved[14];
  uint16_t row_bytes[16];
  uint8_t rows[16];
};

__attribute__((tls_model("initial-exec"))) thread_local struct {
  Configuration shape;
  uint32_t words[8][16][16];
} tiles;

std::atomic<bool> granted;
std::atomic<long> products;

void require(bool holds, const char* rule) {
  if (holds) return;
  std::fprintf(stderr, "The model of AMX faulted: %s\n", rule);
  std::abort();
}

void configure(const uint8_t* from) {
  tiles = {};
  std::memcpy(&tiles.shape, from, sizeof tiles.shape);
  const Configuration& shape = tiles.shape;
  require(shape.palette <= 1 && shape.start_row == 0, "there is one palette");
  for (const uint8_t byte : shape.reserved) require(byte == 0, "reserved bytes must be 0");
  for (int i = 0; i < 16; ++i) {
    require(shape.rows[i] <= (i < 8 ? 16 : 0) && shape.row_bytes[i] <= (i < 8 ? 64 : 0) &&
                !shape.rows[i] == !shape.row_bytes[i],
            "a tile has an impossible shape");
  }
}

int usable(int tile) {
  require(granted, "Linux has not been asked for the tiles");
  require(tile < 8 && tiles.shape.palette && tiles.shape.rows[tile], "a tile is not configured");
  return tile;
}

/// Calls `body(row of c, row of a, words of b, depth)` for each row.
template <class Body>
void for_rows_of_product(int c, int a, int b, const Body& body) {
  const Configuration& shape = tiles.shape;
  require(c != a && c != b && a != b, "a product's tiles must differ");
  require(shape.rows[c] == shape.rows[a] && shape.row_bytes[c] == shape.row_bytes[b] &&
              shape.row_bytes[a] == 4 * shape.rows[b],
          "a product's shapes must agree");
  for (int m = 0; m < shape.rows[c]; ++m)
    body(tiles.words[c][m], tiles.words[a][m], tiles.words[b], shape.rows[b]);
  ++products;
}

void multiply_bfloat16(int c, int a, int b) {
  _mm_setcsr(_mm_getcsr() | 0x8040);  // Denormals count as 0. Leaving the handler undoes this.
  const auto real = [](uint32_t bits) { return std::bit_cast<float>(bits); };
  for_rows_of_product(c, a, b, [&](uint32_t* to, const uint32_t* left, auto* right, int depth) {
    float even[16] = {}, odd[16] = {};
    for (int k = 0; k < depth; ++k) {
      for (int n = 0; n < 16; ++n) {
        even[n] += real(left[k] << 16) * real(right[k][n] << 16);
        odd[n] += real(left[k] & 0xffff0000) * real(right[k][n] & 0xffff0000);
      }
    }
    for (int n = 0; n < 16; ++n) to[n] = std::bit_cast<uint32_t>(real(to[n]) + (even[n] + odd[n]));
  });
}

void multiply_int8(int c, int a, int b) {
  for_rows_of_product(c, a, b, [&](uint32_t* to, const uint32_t* left, auto* right, int depth) {
    uint32_t sums[16] = {};
    for (int k = 0; k < depth; ++k) {
      for (int shift = 0; shift < 32; shift += 8) {
        for (int n = 0; n < 16; ++n)
          sums[n] += int8_t(left[k] >> shift) * (int32_t(right[k][n] << (24 - shift)) >> 24);
      }
    }
    for (int n = 0; n < 16; ++n) to[n] += sums[n];
  });
}

/// A memory operand. A tile's rows lie `index` bytes apart.
struct Address {
  uint8_t* base;
  int64_t index;
};

/// Decodes from the ModRM byte on, and moves `code` past the operand.
Address read_address(const uint8_t*& code, int high_index, int high_base, const greg_t* registers) {
  constexpr int kSlots[] = {REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP, REG_RSI, REG_RDI,
                            REG_R8,  REG_R9,  REG_R10, REG_R11, REG_R12, REG_R13, REG_R14, REG_R15};
  const int mode = *code >> 6, has_index = (*code & 7) == 4;
  int base = *code++ & 7;
  int64_t index = 0;
  if (has_index) {
    const int number = (*code >> 3 & 7) | high_index;
    if (number != 4) index = registers[kSlots[number]] << (*code >> 6);
    base = *code++ & 7;
  }
  const bool has_no_base = mode == 0 && base == 5;
  int32_t displacement = mode == 1 ? int8_t(*code++) : 0;
  if (mode == 2 || has_no_base) std::memcpy(&displacement, code, 4), code += 4;
  const int64_t start = !has_no_base ? registers[kSlots[base | high_base]]
                        : has_index  ? 0
                                     : reinterpret_cast<int64_t>(code);
  return {reinterpret_cast<uint8_t*>(start + displacement), index};
}

/// Returns the instruction after this one, or null if it is not a tile's.
const uint8_t* run_on_tiles(const uint8_t* code, const greg_t* registers) {
  if (code[0] != 0xc4 || (code[1] & 31) != 2 || (code[2] & 0x84)) return nullptr;
  enum Prefix { none, x66, xf3, xf2 };
  const int prefix = code[2] & 3, opcode = code[3], first = code[4] >> 3 & 7, second = code[4] & 7,
            third = ~code[2] >> 3 & 15;
  if (code[4] >> 6 == 3) {
    if (opcode == 0x49 && prefix == none) {
      tiles.shape = {};
    } else if (opcode == 0x49 && prefix == xf2) {
      std::memset(tiles.words[usable(first)], 0, sizeof tiles.words[0]);
    } else if (opcode == 0x5c && prefix == xf3) {
      multiply_bfloat16(usable(first), usable(second), usable(third));
    } else if (opcode == 0x5e && prefix == xf2) {
      multiply_int8(usable(first), usable(second), usable(third));
    } else {
      return nullptr;
    }
    return code + 5;
  }
  if (opcode == 0x49 ? prefix != none : opcode != 0x4b) return nullptr;
  const uint8_t* next = code + 4;
  const auto [base, index] = read_address(next, ~code[1] >> 3 & 8, ~code[1] >> 2 & 8, registers);
  if (opcode == 0x49) return configure(base + index), next;
  const int tile = usable(first), bytes = tiles.shape.row_bytes[tile];
  for (int row = 0; row < tiles.shape.rows[tile]; ++row) {
    prefix == xf3 ? std::memcpy(base + row * index, tiles.words[tile][row], bytes)
                  : std::memcpy(tiles.words[tile][row], base + row * index, bytes);
  }
  return next;
}

/// The interrupted thread's vector registers, which XSAVE has stored in four parts.
class Vectors {
 public:
  explicit Vectors(void* area) : area_(static_cast<uint8_t*>(area)) {}

  void read(int number, void* to) const {
    for_parts(number, [&](uint8_t* part, int at, int bytes) {
      std::memcpy(static_cast<uint8_t*>(to) + at, part, bytes);
    });
  }

  void write(int number, const void* from) const {
    for_parts(number, [&](uint8_t* part, int at, int bytes) {
      std::memcpy(part, static_cast<const uint8_t*>(from) + at, bytes);
    });
  }

 private:
  static unsigned offset_of(int component) {
    unsigned size, offset, unused;
    __cpuid_count(13, component, size, offset, unused, unused);
    return offset;
  }
  static inline const unsigned kOffsets[] = {160, offset_of(2), offset_of(6), offset_of(7)};

  template <class Body>
  void for_parts(int number, const Body& body) const {
    constexpr int kComponents[] = {1, 2, 6, 7}, kBytes[] = {16, 16, 32, 64}, kAt[] = {0, 16, 32, 0};
    for (int i = number < 16 ? 0 : 3; i < (number < 16 ? 3 : 4); ++i) {
      // A component that is all zeros need not have been stored.
      if (!(area_[512] >> kComponents[i] & 1)) std::memset(area_ + kOffsets[i], 0, 16 * kBytes[i]);
      area_[512] |= 1 << kComponents[i];
      body(area_ + kOffsets[i] + number % 16 * kBytes[i], kAt[i], kBytes[i]);
    }
  }

  uint8_t* area_;
};

/// Likewise for vcvtne2ps2bf16 between whole registers, which every CPU with AMX has.
const uint8_t* run_conversion(const uint8_t* code, const Vectors& vectors) {
  if (code[0] != 0x62 || (code[1] & 15) != 2 || (code[2] & 0x87) != 7 || (code[3] & 0xf7) != 0x40 ||
      code[4] != 0x72 || code[5] >> 6 != 3)
    return nullptr;
  const int high = ~code[1];
  uint32_t floats[32];
  uint16_t rounded[32];
  vectors.read((code[5] & 7) | (high >> 2 & 24), floats);
  vectors.read((~code[2] >> 3 & 15) | (~code[3] << 1 & 16), floats + 16);
  for (int i = 0; i < 32; ++i) {
    const uint32_t bits = floats[i], size = bits & 0x7fffffff;
    rounded[i] = (size > 0x7f800000   ? bits | 0x400000
                  : size < 0x00800000 ? bits - size
                                      : bits + 0x7fff + (bits >> 16 & 1)) >>
                 16;
  }
  vectors.write((code[5] >> 3 & 7) | (high >> 4 & 8) | (high & 16), rounded);
  return code + 6;
}

void on_illegal_instruction(int, siginfo_t*, void* context) {
  mcontext_t& machine = static_cast<ucontext_t*>(context)->uc_mcontext;
  const auto* code = reinterpret_cast<const uint8_t*>(machine.gregs[REG_RIP]);
  const uint8_t* next = run_on_tiles(code, machine.gregs);
  if (!next) next = run_conversion(code, Vectors(machine.fpregs));
  require(next, "an instruction is unknown");
  // Signals are slow, so one serves a whole run.
  while (const uint8_t* after = run_on_tiles(next, machine.gregs)) next = after;
  machine.gregs[REG_RIP] = reinterpret_cast<greg_t>(next);
}

}  // namespace

extern "C" long modelled_products() { return products; }

extern "C" long syscall(long number, ...) {
  long given[6];
  va_list list;
  va_start(list, number);
  for (long& argument : given) argument = va_arg(list, long);
  va_end(list);
  if (number != SYS_arch_prctl || given[0] != 0x1023 || given[1] != 18) {
    const auto real = reinterpret_cast<long (*)(long, ...)>(dlsym(RTLD_NEXT, "syscall"));
    return real(number, given[0], given[1], given[2], given[3], given[4], given[5]);
  }
  struct sigaction action = {};
  action.sa_sigaction = on_illegal_instruction, action.sa_flags = SA_SIGINFO;
  granted = true;
  return sigaction(SIGILL, &action, nullptr);
}
