/* Written by prunery for a 32-bit microcontroller. Compile model.c with it, as C99 or C++. */
#ifndef {{ NAME }}_PRUNERY_H
#define {{ NAME }}_PRUNERY_H

#include <stdint.h>

#define {{ NAME }}_CHANNELS {{ shape[0] }}
#define {{ NAME }}_HEIGHT {{ shape[1] }}
#define {{ NAME }}_WIDTH {{ shape[2] }}
#define {{ NAME }}_CLASSES {{ classes | length }}
/* The caller owns the arena: this many bytes, aligned to 4, for one call at a time. */
#define {{ NAME }}_ARENA_BYTES {{ arena_bytes }}

#ifdef __cplusplus
extern "C" {
#endif

{{ frame_declarations }}
/* Takes a picture that is fitted already, and returns its likeliest class. `probabilities` gets
   {{ NAME }}_CLASSES calibrated ones, or may be null.
   {{ fitting_words }} */
int {{ name }}_predict(const uint8_t *pixels_hwc, float *probabilities, void *arena);

/* In UTF-8. */
extern const char *const {{ name }}_classes[];

#ifdef __cplusplus
}
#endif

#endif
