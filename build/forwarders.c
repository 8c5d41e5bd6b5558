// Lets a program that is linked with cust start where there is no NVIDIA driver.
//
// forwarders.rs appends a definition of each function in cuda.h, which finds its namesake in the
// driver on first use, and calls it. This file holds what they share.

// Declares every version of each function, under the name that the driver exports.
#define __CUDA_API_VERSION_INTERNAL
#include <cuda.h>

#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>

// Weak, so that two versions of gradwire can be in one program. Hidden, so that a shared library
// that holds gradwire does not offer these names to others.
#define SHARED __attribute__((weak, visibility("hidden")))

SHARED pthread_once_t gradwire_cuda_once = PTHREAD_ONCE_INIT;
SHARED void *gradwire_cuda_driver;
SHARED char gradwire_cuda_reason[512];
SHARED _Thread_local int gradwire_cuda_code;

static void load(void) {
    gradwire_cuda_driver = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
    if (!gradwire_cuda_driver)
        snprintf(gradwire_cuda_reason, sizeof gradwire_cuda_reason, "%s", dlerror());
}

// Why the driver cannot be loaded, or null if it can.
SHARED const char *gradwire_cuda_load_error(void) {
    pthread_once(&gradwire_cuda_once, load);
    return gradwire_cuda_driver ? NULL : gradwire_cuda_reason;
}

// The driver's own code for this thread's last call that failed.
SHARED int gradwire_cuda_last_failure(void) { return gradwire_cuda_code; }

// Rust may receive only the codes in cust's enum, which are those of CUDA 11.4.
static CUresult known(int code) {
    if (code != CUDA_SUCCESS) gradwire_cuda_code = code;
    switch (code) {
    case 0 ... 8:
    case 34:
    case 100 ... 102:
    case 200 ... 202:
    case 205 ... 224:
    case 300 ... 304:
    case 400 ... 401:
    case 500:
    case 600:
    case 700 ... 705:
    case 708 ... 720:
    case 800 ... 809:
    case 900 ... 911:
        return code;
    default:
        return CUDA_ERROR_UNKNOWN;
    }
}

// The driver's function of this name, which `slot` remembers; or null.
static void *find(void **slot, const char *name) {
    void *function = __atomic_load_n(slot, __ATOMIC_ACQUIRE);
    if (!function && !gradwire_cuda_load_error()) {
        function = dlsym(gradwire_cuda_driver, name);
        __atomic_store_n(slot, function, __ATOMIC_RELEASE);
    }
    return function;
}

// The result of a function that was not found.
static int absent(void) {
    return gradwire_cuda_driver ? CUDA_ERROR_NOT_SUPPORTED : CUDA_ERROR_NO_DEVICE;
}
