// A stand-in, with only what the example calls.
#include <Arduino.h>

enum { MALLOC_CAP_8BIT };

inline void *heap_caps_aligned_alloc(size_t, size_t, uint32_t) { return SCENE + 0x100000; }
