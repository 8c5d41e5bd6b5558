// Kernels with a fault each for scripts/check-machine-code to find, and one with none.

__device__ void copy_asynchronously(const float *from) {
    __shared__ float tile[32];
    auto to = static_cast<unsigned>(__cvta_generic_to_shared(tile + threadIdx.x));
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(to), "l"(from + threadIdx.x));
}

__device__ void multiply(float *c) {
    unsigned a = __float_as_uint(c[4]);
    asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 "
                 "{%0, %1, %2, %3}, {%4, %4}, {%4}, {%0, %1, %2, %3};"
                 : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
                 : "r"(a));
}

extern "C" __global__ void gemm_f16_kk(float *data) {
    copy_asynchronously(data);
    multiply(data);
}

extern "C" __global__ void gemm_bf16_kk(float *data) { copy_asynchronously(data); }

extern "C" __global__ void conv_dgrad_tf32_wide(float *data) { multiply(data); }

// 2,048 resident threads leave 32 registers to each.
extern "C" __global__ void __launch_bounds__(1024, 2) greedy(float *data) {
    float values[64];
#pragma unroll
    for (int i = 0; i < 64; i++)
        values[i] = data[i * 1024 + threadIdx.x];
    __syncthreads();
#pragma unroll
    for (int i = 0; i < 64; i++)
        data[i * 1024 + threadIdx.x] = values[63 - i];
}
