// Kernels that are right with `fault` at 0, and have one fault planted at any other number.
// Each leaves 1 in the first 128 words of `out`, given `ones`.

#define KERNEL(name) extern "C" __global__ void name(int fault, const unsigned* ones, unsigned* out)
#define ASM(text, ...) asm volatile(text ::__VA_ARGS__ : "memory")

extern __shared__ __align__(1024) unsigned tile[];

__device__ unsigned at(const void* pointer) { return __cvta_generic_to_shared(pointer); }
__device__ unsigned opposite() { return 127 - threadIdx.x; }

__device__ void wait(void* mbarrier, int parity) {
    for (int done = 0; !done;)
        asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.b32 %0, 1, 0, p; }"
                     : "=r"(done) : "r"(at(mbarrier)), "r"(parity) : "memory");
}

KERNEL(exchange) {
    volatile unsigned* words = tile;
    words[threadIdx.x] = ones[threadIdx.x];
    if (fault != 1) __syncthreads();
    out[threadIdx.x] = words[opposite()];
    if (fault != 2) __syncthreads();
    words[threadIdx.x] = 2;
    if (fault == 3) words[threadIdx.x % 32] = threadIdx.x;
    if (fault != 4) __syncwarp();
    out[threadIdx.x] *= words[threadIdx.x ^ 16] - 1;
}

KERNEL(addresses) {
    unsigned own[4] = {ones[0], ones[1], ones[2], ones[3]};
    const char* source = (const char*)ones + (fault == 1 ? 512 : fault == 2 ? 2 : 0);
    char* place = (char*)(tile + threadIdx.x) + (fault == 3 ? 8192 : fault == 4 ? 1 : 0);
    *(volatile unsigned*)place = *(const unsigned*)source;
    out[threadIdx.x] = *(volatile unsigned*)place * own[fault];
}

KERNEL(unwritten) {
    if (fault != 1) tile[threadIdx.x] = 1;
    __syncthreads();
    if (fault != 2) out[threadIdx.x] = tile[opposite()];
}

KERNEL(thread_copies) {
    for (int stage = 0; stage < 2; stage++) {
        ASM("cp.async.ca.shared.global [%0], [%1], 4;", "r"(at(tile + 128 * stage + threadIdx.x)), "l"(ones));
        if (fault != 1) ASM("cp.async.commit_group;");
    }
    if (fault != 2) ASM("cp.async.wait_group 1;");
    if (fault != 3) __syncthreads();
    out[threadIdx.x] = tile[opposite() + (fault == 4 ? 128 : 0)];
}

KERNEL(barriers) {
    if (threadIdx.x >= 64) {
        tile[threadIdx.x] = tile[opposite()] = 1;
        if (fault != 1) ASM("bar.arrive 1, %0;", "r"(fault == 2 ? 96 : 128));
        return;
    }
    ASM("bar.sync 1, 128;");
    out[threadIdx.x] = out[opposite()] = tile[threadIdx.x];
}

KERNEL(matrices) {
    tile[threadIdx.x] = 1;
    __syncthreads();
    if (fault == 1 && threadIdx.x % 32 > 15) return;
    unsigned row = at(tile) + threadIdx.x % 8 * 16 + (fault == 2 ? 8 : 0);
    asm volatile("ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%0}, [%1];" : "=r"(out[threadIdx.x]) : "r"(row));
}

KERNEL(bulk_loads) {
    __shared__ unsigned long long landed;
    if (threadIdx.x == 0) ASM("mbarrier.init.shared::cta.b64 [%0], 1;", "r"(at(&landed)));
    if (fault != 1) __syncthreads();
    for (int round = 0; round < 2; round++) {
        if (threadIdx.x == 0) {
            ASM("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;", "r"(at(&landed)),
                "r"(fault == 2 ? 528 : fault == 3 ? 256 : 512));
            for (int half = 0; half < 128; half += 64)
                ASM("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], 256, [%2];",
                    "r"(at(tile + half)), "l"(ones + half), "r"(at(&landed)));
        }
        if (fault == 7) return;
        if (fault != 4) wait(&landed, fault == 5 ? 0 : round);
        out[threadIdx.x] = tile[opposite()];
        if (fault != 6) __syncthreads();
    }
}

KERNEL(bulk_stores) {
    out[threadIdx.x] = 0;
    tile[threadIdx.x] = 1;
    if (fault != 1) ASM("fence.proxy.async;");
    __syncthreads();
    if (threadIdx.x == 0) {
        ASM("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.u32 [%0], [%1], 512;", "l"(out), "r"(at(tile)));
        ASM("cp.async.bulk.commit_group;");
    }
    if (threadIdx.x == (fault == 2) && fault != 3) ASM("cp.async.bulk.wait_group.read 0;");
    __syncthreads();
    if (fault != 3) tile[threadIdx.x] = 2;
}

KERNEL(warpgroup) {
    // Both halves are a quarter, and a row has 16 of them.
    unsigned quarters = 0x34003400 * ones[0];
    float a = 0, b = 0, c = 0, d = 0;
    tile[threadIdx.x] = tile[128 + threadIdx.x] = quarters;
    if (fault != 1) ASM("fence.proxy.async.shared::cta;");
    __syncthreads();
    unsigned long long descriptor = 1ull << 62 | 64ull << 32 | (at(tile) + (fault == 2 ? 128 : 0)) >> 4;
    if (fault == 3 && threadIdx.x >= 96) return;
    if (fault != 4) ASM("wgmma.fence.sync.aligned;");
    if (fault == 5) asm volatile("add.f32 %0, %0, %0;" : "+f"(a));
    asm volatile("{ .reg .b32 operand; mov.b32 operand, %4; .reg .pred overwrites; setp.eq.s32 overwrites, %6, 6;"
                 "wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {%0, %1, %2, %3}, {operand, %4, %4, %4}, %5, 1, 1, 1, 0;"
                 "@overwrites add.u32 operand, %4, 1; }"
                 : "+f"(a), "+f"(b), "+f"(c), "+f"(d) : "r"(quarters), "l"(descriptor), "r"(fault) : "memory");
    if (fault != 7) ASM("wgmma.commit_group.sync.aligned;");
    if (fault == 8) asm volatile("add.f32 %0, %0, %0;" : "+f"(a));
    if (fault == 9) {
        __syncthreads();
        tile[threadIdx.x] = 0;
    }
    asm volatile("wgmma.wait_group.sync.aligned 0;" : "+f"(a), "+f"(b), "+f"(c), "+f"(d) : : "memory");
    tile[threadIdx.x] = 0;
    out[threadIdx.x] = a * b * c * d;
}

// It starts with 168 registers in each thread, so two warpgroups may have 240 once the third has 24.
extern "C" __global__ __launch_bounds__(384, 1) void registers(int fault, const unsigned* ones, unsigned* out) {
    if (threadIdx.x >= 128) ASM("setmaxnreg.inc.sync.aligned.u32 240;");
    else if (fault == 1) ASM("setmaxnreg.dec.sync.aligned.u32 32;");
    else ASM("setmaxnreg.dec.sync.aligned.u32 24;");
    __syncthreads();
    if (threadIdx.x < 128) out[threadIdx.x] = ones[0];
}

// Each of 20 blocks waits for its turn, and then counts itself. The turn is in word 128, and starts at -1.
KERNEL(turns) {
    unsigned place = fault == 1 ? gridDim.x - 1 - blockIdx.x : blockIdx.x, turn;
    unsigned long long start, now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(start));
    do {
        if (fault == 3) turn = *(volatile unsigned*)(out + 128);
        else asm volatile("ld.acquire.gpu.u32 %0, [%1];" : "=r"(turn) : "l"(out + 128) : "memory");
        asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
        if (fault == 2 && now - start > 10000000000) __trap();
    } while (__syncthreads_or(turn + 1 != place + (fault == 2)));
    unsigned count = place == 0 ? 0 : out[opposite()];
    if (fault != 6) __syncthreads();
    out[threadIdx.x] = place + 1 < gridDim.x ? count + 1 : count == place;
    if (fault != 5) __syncthreads();
    if (threadIdx.x == 0 && fault == 4) *(volatile unsigned*)(out + 128) = place;
    else if (threadIdx.x == 0) ASM("st.release.gpu.u32 [%0], %1;", "l"(out + 128), "r"(place));
}

// Blocks add to the same floats. They take turns, unless `fault` is set.
KERNEL(sums) {
    int* turn = (int*)out + 128;
    if (threadIdx.x == 0 && !fault) {
        while (atomicAdd(turn, 0) + 1 != blockIdx.x) {}
        __threadfence();
    }
    __syncthreads();
    atomicAdd((float*)ones + threadIdx.x, 0.25f);
    __threadfence();
    __syncthreads();
    if (threadIdx.x == 0) atomicAdd(turn, 1);
}

// `fault` is the step from one lane's word to the next, less one.
KERNEL(banks) {
    volatile unsigned* word = tile + threadIdx.x % 32 * (fault + 1);
    if (threadIdx.x < 32) *word = 1;
    __syncthreads();
    unsigned product = 1;
#pragma unroll 1
    for (int round = 0; round < 10 * ones[0]; round++) product *= *word;
    out[threadIdx.x] = product;
}
