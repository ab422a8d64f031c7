/* Stands in for CUDA and TVM-FFI under the host code that the CuTe DSL generates.
 * Launches and errors go to the worker's callbacks; everything else just succeeds. */
#include <stdint.h>
#include <stdio.h>
#include <string.h>

enum { SM_COUNT = 16, CAPABILITY_MAJOR = 75, CAPABILITY_MINOR = 76, SHARED_BYTES = 97 };
enum { INVALID_VALUE = 1 };

void (*on_launch)(const void *config, const char *kernel, void **parameters);
void (*on_error)(const char *kind, const char *text);
int capability, sm_count, shared_bytes;

int _cudaLaunchKernelEx(const void *config, const char *kernel, void **parameters) {
    on_launch(config, kernel, parameters);
    return 0;
}

int _cudaDeviceGetAttribute(int *value, int attribute, int device) {
    switch (attribute) {
    case SM_COUNT: *value = sm_count; return 0;
    case CAPABILITY_MAJOR: *value = capability / 10; return 0;
    case CAPABILITY_MINOR: *value = capability % 10; return 0;
    case SHARED_BYTES: *value = shared_bytes; return 0;
    default: return INVALID_VALUE;
    }
}

/* A kernel's handle is its name, so that a launch says which kernel it means. */
int _cudaLibraryGetKernel(char **kernel, void *library, const char *name) {
    *kernel = strdup(name);
    return 0;
}

int _cudaLibraryLoadData(void **library) { *library = &capability; return 0; }
int _cudaGetDevice(int *device) { *device = 0; return 0; }
int _cuKernelGetAttribute(int *value) { *value = 0; return 0; }
int _cudaSetDevice(void) { return 0; }
int _cudaFuncSetAttribute(void) { return 0; }
int _cudaKernelSetAttributeForDevice(void) { return 0; }
int _cudaLibraryUnload(void) { return 0; }
void cuda_dialect_unload_library_once(void) {}

int cuda_dialect_init_library_once(void **state, int (*init)(void *), int (*load)(void *, int)) {
    void **libraries = state;
    if (*state) return 0;
    return init(&libraries) || load(&libraries, 0);
}

void *TVMFFIEnvGetStream(void) { return NULL; }

void TVMFFIErrorSetRaisedFromCStr(const char *kind, const char *text) { on_error(kind, text); }

void TVMFFIErrorSetRaisedFromCStrParts(const char *kind, const char **parts, int32_t count) {
    for (int i = 0; i < count; i++)
        if (parts[i]) on_error(kind, parts[i]);
}

void CuteDSLRT_TVMFFISetRaisedCudaError(void *setter, int code) {
    char text[32];
    snprintf(text, sizeof text, "CUDA error %d", code);
    on_error("RuntimeError", text);
}
