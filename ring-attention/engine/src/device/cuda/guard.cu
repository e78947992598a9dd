// Follows each block that NCCL receives. An abort ends NCCL's kernel with the block half written, and the
// call that asked for it may have returned by then. This turns such a block into NaN, in every dtype.
//
// Being tiny, it is also the module with which a card is first tried.

struct Guard {
    const unsigned* aborted;
    unsigned char* block;
    unsigned long long bytes;
};

extern "C" __global__ void spoil_if_aborted(const __grid_constant__ Guard guard) {
    if (*guard.aborted == 0) return;
#pragma unroll 1
    for (unsigned long long at = threadIdx.x; at < guard.bytes; at += blockDim.x) guard.block[at] = 0xff;
}
