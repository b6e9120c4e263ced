#include <limits.h>
#include <stddef.h>
#include <stdint.h>

#if INT_MAX < 2147483647
#error "The model needs a 32-bit processor."
#endif
#if defined(__BYTE_ORDER__) && __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "The tables are little-endian."
#endif

#if defined(__GNUC__)
#define ALIASES __attribute__((may_alias))
#define APART static __attribute__((noinline))
#define INLINE static inline __attribute__((always_inline))
#else
#define ALIASES
#define APART static
#define INLINE static inline
#endif

/* Arduino's cores ask for small code, which is far slower. And these small cores have no use for
   early loads, which would only push the sums out of their registers. */
#if defined(__GNUC__) && !defined(__clang__) && defined(__OPTIMIZE__)
#pragma GCC optimize("O2", "no-schedule-insns")
#endif

/* The dual multiply-add of the Cortex-M4, M7 and M33. All cores get the same bits. */
#if defined(__GNUC__) && defined(__thumb2__) && defined(__ARM_FEATURE_DSP) && \
    defined(__ARM_FEATURE_UNALIGNED) && !defined(PRUNERY_PLAIN)
#define DUAL_MULTIPLY 1
#else
#define DUAL_MULTIPLY 0
#endif

/* A word holds a value of each of two channels, at one pixel. */
typedef int16_t ALIASES value;
typedef uint32_t ALIASES word32;
typedef int32_t ALIASES total;
typedef uint16_t ALIASES counter;
typedef const unsigned char *bytes;

/* Each pair of channels has a plane of `held` rows, used in turn. Places are in words. */
typedef struct {
    uint32_t at, plane;
    uint16_t height, width, held, row_words;
} tensor;

typedef struct {
    uint32_t table, scratch;
    uint16_t in, other, channels, rows, staged_pairs, line_words;
    int16_t span_down, span_across, stride_down, stride_across, top, left, phases, fill, low, high;
    uint8_t kind, function, fine_bits;
} step;

typedef struct ALIASES { int16_t bias; uint8_t scale, widen; } filter;
typedef struct ALIASES { uint16_t a, b; int16_t of_a, of_b, bias; uint8_t shift, widen; } terms;
typedef struct ALIASES { int32_t gain, offset; } levels;
