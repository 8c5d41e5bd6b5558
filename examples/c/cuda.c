/* Runs a linear layer with LeakyReLU on memory and a stream that this program gets from the CUDA
 * driver itself, and checks the result. It needs a library from scripts/install-c --cuda.
 *
 *     cc cuda.c $(pkg-config --cflags --libs gradwire-static) -I/usr/local/cuda/include -lcuda
 */
#include <cuda.h>
#include <gradwire.h>
#include <stdio.h>
#include <stdlib.h>

enum { ROWS = 4, INS = 96, OUTS = 40 };

static void check(int failed, const char *why) {
    if (failed) {
        fprintf(stderr, "error: %s\n", why);
        exit(1);
    }
}

#define DRIVER(call) check((call) != CUDA_SUCCESS, #call)

static CUdeviceptr upload(const float *values, size_t len) {
    CUdeviceptr copy;
    DRIVER(cuMemAlloc(&copy, len * sizeof(float)));
    DRIVER(cuMemcpyHtoD(copy, values, len * sizeof(float)));
    return copy;
}

int main(void) {
    static float x[ROWS * INS], weight[OUTS * INS], y[ROWS * OUTS];
    /* Small whole numbers, whose sums are exact in any order. */
    for (int at = 0; at < ROWS * INS; at++) {
        x[at] = (float)(at % 7 - 3);
    }
    for (int at = 0; at < OUTS * INS; at++) {
        weight[at] = (float)(at % 5 - 2);
    }

    CUdevice gpu;
    CUcontext context, current;
    CUstream stream;
    DRIVER(cuInit(0));
    DRIVER(cuDeviceGet(&gpu, 0));
    DRIVER(cuDevicePrimaryCtxRetain(&context, gpu));
    DRIVER(cuCtxSetCurrent(context));
    DRIVER(cuStreamCreate(&stream, CU_STREAM_DEFAULT));
    CUdeviceptr on_gpu[3] = {upload(x, ROWS * INS), upload(weight, OUTS * INS),
                             upload(y, ROWS * OUTS)};

    gw_linear_desc layer = GW_INIT(gw_linear_desc);
    layer.rows = ROWS;
    layer.in_features = INS;
    layer.out_features = OUTS;
    layer.activation.kind = GW_ACTIVATION_LEAKY_RELU;
    layer.activation.slope = 0.25f;
    gw_input input = gw_in((void *)on_gpu[0], ROWS * INS, GW_DTYPE_F32);
    gw_parameters parameters = {gw_in((void *)on_gpu[1], OUTS * INS, GW_DTYPE_F32),
                                gw_in(NULL, 0, GW_DTYPE_NONE)};
    gw_output output = gw_out((void *)on_gpu[2], ROWS * OUTS, GW_DTYPE_F32);

    /* gradwire needs no context to be current, and leaves the thread as it found it. */
    DRIVER(cuCtxSetCurrent(NULL));
    gw_device *device = gw_device_new();
    int failed = gw_device_open_cuda(device, 0) || gw_device_set_stream(device, stream) ||
                 gw_linear_forward(device, &layer, input, parameters, output);
    check(failed, gw_device_error(device));
    DRIVER(cuCtxGetCurrent(&current));
    check(current != NULL, "the thread's context was changed");

    DRIVER(cuCtxSetCurrent(context));
    DRIVER(cuStreamSynchronize(stream));
    DRIVER(cuMemcpyDtoH(y, on_gpu[2], sizeof y));
    for (int at = 0; at < ROWS * OUTS; at++) {
        float sum = 0;
        for (int in = 0; in < INS; in++) {
            sum += x[at / OUTS * INS + in] * weight[at % OUTS * INS + in];
        }
        check(y[at] != (sum > 0 ? sum : sum / 4), "a result is wrong");
    }
    printf("%d results are right\n", ROWS * OUTS);

    gw_device_free(device);
    for (int at = 0; at < 3; at++) {
        DRIVER(cuMemFree(on_gpu[at]));
    }
    DRIVER(cuStreamDestroy(stream));
    DRIVER(cuDevicePrimaryCtxRelease(gpu));
    return 0;
}
