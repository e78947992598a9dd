// Scalar and warp-wide instructions, as NVRTC emits them. A thread writes its results side by side.

typedef unsigned long long u64;
typedef long long i64;

#define RESULT(type, constraint, text, ...)                        \
    [&] {                                                          \
        type result;                                               \
        asm volatile(text : constraint(result) : __VA_ARGS__);     \
        return result;                                             \
    }()
#define WORD(text, ...) RESULT(unsigned, "=r", text, __VA_ARGS__)
#define HALF(text, ...) RESULT(unsigned short, "=h", text, __VA_ARGS__)
#define WRITE(...)                                                     \
    const u64 results[] = {__VA_ARGS__};                               \
    for (unsigned index = 0; index < sizeof results / 8; index++) out[thread * 64 + index] = results[index];

__constant__ short primes[] = {2, 3, 5, -7};

extern "C" __global__ void integers(const u64* inputs, u64* out) {
    unsigned thread = blockIdx.x * blockDim.x + threadIdx.x;
    u64 x = inputs[2 * thread], y = inputs[2 * thread + 1];
    unsigned a = x, b = y, c = x >> 32;
    unsigned __int128 sum = ((unsigned __int128)y << 64 | x) + ((unsigned __int128)x << 64 | y);
    WRITE(x / (y >> 20 | 1), u64((i64)x % ((i64)y >> 40 | 1)), u64((int)a / ((int)b >> 20 | 1)), __umul64hi(x, y),
          u64(__mul64hi(x, y)), __umulhi(a, b), u64((i64)(int)a * (int)b + y), u64((i64)x >> b % 64), x << b % 64,
          u64(min((short)a, (short)b)), u64((short)a >> b % 16), u64(((const signed char*)inputs)[16 * thread + 1]),
          u64(__popcll(x)), u64(__clz(a >> b % 32)), __brev(a), u64(__ffs(a)), __funnelshift_l(a, b, c),
          __byte_perm(a, b, c & 0x7777), WORD("bfe.s32 %0, %1, %2, 7;", "r"(a), "r"(b % 32)),
          WORD("bfi.b32 %0, %1, %2, 9, 5;", "r"(a), "r"(b)), WORD("lop3.b32 %0, %1, %2, %3, 0xca;", "r"(a), "r"(b), "r"(c)),
          WORD("shl.b32 %0, %1, %2;", "r"(a), "r"(b % 64)), u64(sum >> 64), u64(primes[a % 4]))
}

extern "C" __global__ void floats(const float* inputs, u64* out) {
    unsigned thread = blockIdx.x * blockDim.x + threadIdx.x;
    float a = inputs[2 * thread], b = inputs[2 * thread + 1];
    unsigned halves = WORD("cvt.rn.f16x2.f32 %0, %1, %2;", "f"(a), "f"(b));
    unsigned short bytes = HALF("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;", "f"(a), "f"(b));
    WRITE(halves, HALF("cvt.rn.f16.f32 %0, %1;", "f"(a)), HALF("cvt.rn.bf16.f32 %0, %1;", "f"(a)),
          HALF("cvt.rz.bf16.f32 %0, %1;", "f"(a)), WORD("cvt.f32.f16 %0, %1;", "h"((unsigned short)halves)),
          WORD("mul.rn.f16x2 %0, %1, %1;", "r"(halves)), WORD("cvt.rn.f16x2.e4m3x2 %0, %1;", "h"(bytes)),
          __float_as_uint(__fmul_rd(a, b)), __float_as_uint(__fmul_ru(a, b)), u64(__float2int_rn(a)),
          __float_as_uint(fmaxf(a, b)), __float_as_uint(__saturatef(a)), a < b, !(a >= b),
          WORD("ex2.approx.ftz.f32 %0, %1;", "f"(a)))
}

// Lanes leave a loop at different times, and go different ways, before they exchange values.
extern "C" __global__ void lanes(const unsigned* inputs, u64* out) {
    __shared__ unsigned total;
    unsigned thread = threadIdx.x, own = inputs[thread], steps = 0, even = 0;
    if (thread == 0) total = 0;
    __syncthreads();
    for (u64 value = own; value != 1; steps++) value = value % 2 ? 3 * value + 1 : value / 2;
    unsigned together = __activemask(), evens = __ballot_sync(~0, own % 2 == 0);
    if (own % 2 == 0) even = __reduce_max_sync(evens, steps);
    atomicAdd(&total, steps);
    unsigned odd = __syncthreads_count(own % 2);
    WRITE(steps, together, evens, even, total, odd, __shfl_xor_sync(~0, steps, 5), __shfl_up_sync(~0, steps, 3, 8),
          __shfl_down_sync(~0, steps, 3, 16), __shfl_sync(~0, steps, own, 4), u64(__all_sync(~0, steps > 20)))
}
