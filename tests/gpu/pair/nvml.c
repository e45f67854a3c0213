// torch counts devices through NVML until CUDA has started.
int nvmlDeviceGetCount_v2(unsigned *count) {
    *count = 2;
    return 0;
}
