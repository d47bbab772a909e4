/* Like the CUDA toolkit's lib64/stubs/libcuda.so, which exists only for linking: calls fail with 34. */
int cuInit(void) { return 34; }
int cuDriverGetVersion(void) { return 34; }
