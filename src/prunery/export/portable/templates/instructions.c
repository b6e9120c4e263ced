/* VECTOR_BYTES is what this compiler's vectors hold. It is 0 without any, or with PRUNERY_PLAIN. */
#if defined(PRUNERY_PLAIN) || !(defined(__clang__) || (defined(__GNUC__) && __GNUC__ >= 9))
#define VECTOR_BYTES 0
#elif defined(__SSE2__)
#include <immintrin.h>
#if defined(__AVX512BW__)
#define VECTOR_BYTES 64
#define ON_SHORTS(name, a, b) (shorts)_mm512_##name##_epi16((__m512i)(a), (__m512i)(b))
/* The unmasked forms set off a false warning in gcc 12. */
#define ON_FLOATS(name, ...) _mm512_maskz_##name##_ps(0xffff, __VA_ARGS__)
#elif defined(__AVX2__)
#define VECTOR_BYTES 32
#define ON_SHORTS(name, a, b) (shorts)_mm256_##name##_epi16((__m256i)(a), (__m256i)(b))
#define ON_FLOATS(name, ...) _mm256_##name##_ps(__VA_ARGS__)
#else
#define VECTOR_BYTES 16
#define ON_SHORTS(name, a, b) (shorts)_mm_##name##_epi16((__m128i)(a), (__m128i)(b))
#define ON_FLOATS(name, ...) _mm_##name##_ps(__VA_ARGS__)
#endif
#if defined(__AVX512VNNI__) && VECTOR_BYTES == 64
#define DOT_PAIRS(sum, a, b) (words)_mm512_dpwssd_epi32((__m512i)(sum), (__m512i)(a), (__m512i)(b))
#else
#define DOT_PAIRS(sum, a, b) ((sum) + (words)ON_SHORTS(madd, a, b))
#endif
#define ADD_SHORTS(a, b) ON_SHORTS(adds, a, b)
#define MAX_SHORTS(a, b) ON_SHORTS(max, a, b)
#define MIN_SHORTS(a, b) ON_SHORTS(min, a, b)
#if defined(__SSSE3__)
#define MUL_SHORTS(a, b) ON_SHORTS(mulhrs, a, b)
#else
#define MUL_SHORTS(a, b) \
    ((shorts)_mm_slli_epi16((__m128i)ON_SHORTS(mulhi, a, b), 1) + \
     (shorts)_mm_avg_epu16(_mm_srli_epi16((__m128i)ON_SHORTS(mullo, a, b), 14), _mm_setzero_si128()))
#endif
#define MAX_FLOATS(a, b) ON_FLOATS(max, b, a)
#define MIN_FLOATS(a, b) ON_FLOATS(min, b, a)
#define SQRT(a) ON_FLOATS(sqrt, a)
#if defined(__FMA__)
#define FMA(a, b, c) ON_FLOATS(fmadd, a, b, c)
#endif
#elif defined(__aarch64__) && defined(__ARM_NEON)
#include <arm_neon.h>
#define VECTOR_BYTES 16
#define ON_SHORTS(name, a, b) (shorts)v##name##q_s16((int16x8_t)(a), (int16x8_t)(b))
#define DOT_HALVES(sum, a, b) vmlal_s16(sum, vmovn_s32((int32x4_t)(a)), vmovn_s32((int32x4_t)(b)))
#define DOT_PAIRS(sum, a, b) (words)DOT_HALVES(DOT_HALVES((int32x4_t)(sum), a, b), (a) >> 16, (b) >> 16)
#define ADD_SHORTS(a, b) ON_SHORTS(qadd, a, b)
#define MUL_SHORTS(a, b) ON_SHORTS(qrdmulh, a, b)
#define MAX_SHORTS(a, b) ON_SHORTS(max, a, b)
#define MIN_SHORTS(a, b) ON_SHORTS(min, a, b)
#define MAX_FLOATS(a, b) (floats)vmaxq_f32((float32x4_t)(a), (float32x4_t)(b))
#define MIN_FLOATS(a, b) (floats)vminq_f32((float32x4_t)(a), (float32x4_t)(b))
#define SQRT(a) (floats)vsqrtq_f32((float32x4_t)(a))
#define FMA(a, b, c) (floats)vfmaq_f32((float32x4_t)(c), (float32x4_t)(a), (float32x4_t)(b))
#elif defined(__wasm_simd128__)
#include <wasm_simd128.h>
#define VECTOR_BYTES 16
#define ON_SHORTS(name, a, b) (shorts)wasm_i16x8_##name((v128_t)(a), (v128_t)(b))
#define DOT_PAIRS(sum, a, b) ((sum) + (words)wasm_i32x4_dot_i16x8((v128_t)(a), (v128_t)(b)))
#define ADD_SHORTS(a, b) ON_SHORTS(add_sat, a, b)
#define MUL_SHORTS(a, b) ON_SHORTS(q15mulr_sat, a, b)
#define MAX_SHORTS(a, b) ON_SHORTS(max, a, b)
#define MIN_SHORTS(a, b) ON_SHORTS(min, a, b)
#define MAX_FLOATS(a, b) (floats)wasm_f32x4_pmax((v128_t)(a), (v128_t)(b))
#define MIN_FLOATS(a, b) (floats)wasm_f32x4_pmin((v128_t)(a), (v128_t)(b))
#define SQRT(a) (floats)wasm_f32x4_sqrt((v128_t)(a))
#else
#define VECTOR_BYTES 0
#endif

#if VECTOR_BYTES
typedef float floats __attribute__((vector_size(VECTOR_BYTES)));
typedef int32_t ints __attribute__((vector_size(VECTOR_BYTES)));
typedef uint32_t words __attribute__((vector_size(VECTOR_BYTES)));
typedef int16_t shorts __attribute__((vector_size(VECTOR_BYTES)));
typedef int16_t half_shorts __attribute__((vector_size(VECTOR_BYTES / 2)));
#define SPLAT(type, x) ((x) - __extension__(type){0})
#ifndef FMA
#define FMA(a, b, c) ((a) * (b) + (c))
#endif
#if defined(__clang__)
#define SHUFFLE(order, a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(order, a, b, ...) __builtin_shuffle(a, b, __extension__(order){__VA_ARGS__})
#endif
#endif

#if defined(__GNUC__)
#define KERNEL static __attribute__((noinline))
#define ALIGNED __attribute__((aligned(64)))
#define COPY __builtin_memcpy
#define CLEAR(at, size) __builtin_memset(at, 0, size)
#else
#define KERNEL static
#define ALIGNED
#define COPY memcpy
#define CLEAR(at, size) memset(at, 0, size)
#endif
#if defined(__BYTE_ORDER__) && __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "The tables are little-endian."
#endif

typedef const unsigned char *bytes;
#define LOAD(type, name, at) type name; COPY(&name, at, sizeof name)
#define STORE(type, value, at) \
    do { type stored = (type)(value); COPY((unsigned char *)(at), &stored, sizeof stored); } while (0)
#if defined(__ARM_FEATURE_SAT) && !defined(__aarch64__) && (defined(__clang__) || __GNUC__ >= 10)
#define SATURATED(x) (int32_t)__builtin_arm_ssat(x, 16)
#else
#define SATURATED(x) ((x) > 32767 ? 32767 : (x) < -32768 ? -32768 : (x))
#endif
#if defined(__ARM_FEATURE_SIMD32) && (defined(__clang__) || __GNUC__ >= 10)
#define DOT_PAIR(sum, a, b) (int32_t)__builtin_arm_smlad(a, b, sum)
#define HIGH_BYTES(a) (int32_t)__builtin_arm_sxtb16((int32_t)((uint32_t)(a) >> 8))
#else
#define LOW_HALF(a) ((((a) & 65535) ^ 32768) - 32768)
#define DOT_PAIR(sum, a, b) ((sum) + LOW_HALF(a) * LOW_HALF(b) + ((a) >> 16) * ((b) >> 16))
#define HIGH_BYTES(a) (((a) >> 24) * 65536 + (LOW_HALF(a) >> 8 & 65535))
#endif
