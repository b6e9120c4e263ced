{# The inner loops. entries.py says what they read. #}
INLINE int32_t saturated(int32_t x) {
#if DUAL_MULTIPLY
    __asm__("ssat %0, #16, %0" : "+r"(x));
    return x;
#else
    return x == (int16_t)x ? x : (x >> 31) ^ 32767;
#endif
}

INLINE int32_t rectified(int32_t x) {
#if DUAL_MULTIPLY
    __asm__("usat %0, #15, %0" : "+r"(x));
    return x;
#else
    return (uint32_t)x <= 32767 ? x : ~(x >> 31) & 32767;
#endif
}

{% if uses("POINTWISE CONV DEPTHWISE MASKED_LINEAR SPARSE_LINEAR") %}
typedef struct { int32_t factor, bias, half, shift; } scaling;

INLINE scaling scaling_of(const filter *f) {
    const int power = f->scale >> 2, factor = 0x1b171310 >> 8 * (f->scale & 3) & 255;
    const scaling by = {factor << power * DUAL_MULTIPLY, f->bias, 1 << (26 - power), 27 - power};
    return by;
}

/* A sum's last five bits are below its inputs' rounding, and 32 bits then hold the product. */
INLINE int32_t scaled(int32_t sum, scaling by) {
#if DUAL_MULTIPLY
    __asm__("smmlar %0, %1, %2, %3" : "=r"(sum) : "r"(sum & ~31), "r"(by.factor), "r"(by.bias));
    return sum;
#else
    return (((sum >> 5) * by.factor + by.half) >> by.shift) + by.bias;
#endif
}

{% endif %}
{% macro dual_loop(name, body) %}
/* A compiler would not find the 14 registers. It is not naked, since gcc 7 believes that a naked
   function changes no register. */
APART bytes {{ name }}(bytes entry, const word32 *in, int stride, int32_t *sums) {
    register bytes r0 __asm__("r0") = entry;
    register const word32 *r1 __asm__("r1") = in;
    register int r2 __asm__("r2") = stride;
    register int32_t *r3 __asm__("r3") = sums;
    __asm__ volatile(
        "push {r3-r11, lr}\n sub r1, r1, r2, lsl #2\n lsls r2, r2, #10\n"
        "movs r4, #0\n movs r5, #0\n movs r6, #0\n movs r7, #0\n"
        "mov r8, r4\n mov r9, r4\n mov r10, r4\n mov r11, r4\n b 2f\n"
        "1: smlawb r1, r2, r3, r1\n sxtb16 r3, r12\n"
{% for line in body %}
        "{{ line }}\n"
{% endfor %}
        "2: ldr r12, [r0], #3\n ands r3, r12, #0xff00\n bne 1b\n"
        "uxtb r3, r12\n sbfx r12, r12, #16, #8\n orrs r3, r3, r12, lsl #8\n"
        "add r1, r1, r3, lsl #2\n bne 2b\n"
        "pop {r3}\n stm r3, {r4-r11}\n pop {r4-r11, lr}\n"
        : "+r"(r0), "+r"(r1), "+r"(r2), "+r"(r3) : : "r12", "cc", "memory");
    return r0;
}
{%- endmacro %}
{% macro plain_loop(name, body) %}
APART bytes {{ name }}(bytes entry, const word32 *in, int stride, int32_t *sums) {
    /* Overflow is only defined without a sign, and a sum may come back from it. */
    uint32_t s0 = 0, s1 = 0, s2 = 0, s3 = 0, s4 = 0, s5 = 0, s6 = 0, s7 = 0;
    for (uintptr_t at = (uintptr_t)in - (uintptr_t)(stride *= 4);; entry += 3) {
        const int first = (int8_t)entry[0], second = (int8_t)entry[2];
        if (entry[1]) {
            const value *x = (const value *)(at += (uintptr_t)(entry[1] * stride));
{% for line in body %}
            {{ line }}
{% endfor %}
        } else if (first | second) {
            at += (uintptr_t)(4 * (second * 256 + (first & 255)));
        } else {
            break;
        }
    }
    sums[0] = (int32_t)s0, sums[1] = (int32_t)s1, sums[2] = (int32_t)s2, sums[3] = (int32_t)s3;
    sums[4] = (int32_t)s4, sums[5] = (int32_t)s5, sums[6] = (int32_t)s6, sums[7] = (int32_t)s7;
    return entry + 3;
}
{%- endmacro %}
#define ADD(sum, weight, place) sum += (uint32_t)(weight * x[place])

{% if uses("POINTWISE CONV") %}
/* One filter, at eight pixels. Returns the next list. */
#if DUAL_MULTIPLY
{{ dual_loop("filter_sums", [
    "ldrd r12, lr, [r1]\\n smlad r4, r12, r3, r4\\n smlad r5, lr, r3, r5",
    "ldrd r12, lr, [r1, #8]\\n smlad r6, r12, r3, r6\\n smlad r7, lr, r3, r7",
    "ldrd r12, lr, [r1, #16]\\n smlad r8, r12, r3, r8\\n smlad r9, lr, r3, r9",
    "ldrd r12, lr, [r1, #24]\\n smlad r10, r12, r3, r10\\n smlad r11, lr, r3, r11",
]) }}
#else
{{ plain_loop("filter_sums", [
    "if (first) {",
    "    ADD(s0, first, 0), ADD(s1, first, 2), ADD(s2, first, 4), ADD(s3, first, 6);",
    "    ADD(s4, first, 8), ADD(s5, first, 10), ADD(s6, first, 12), ADD(s7, first, 14);",
    "}",
    "if (second) {",
    "    ADD(s0, second, 1), ADD(s1, second, 3), ADD(s2, second, 5), ADD(s3, second, 7);",
    "    ADD(s4, second, 9), ADD(s5, second, 11), ADD(s6, second, 13), ADD(s7, second, 15);",
    "}",
]) }}
#endif

{% endif %}
{% if uses("DEPTHWISE") %}
/* The two channels of a pair, each at four pixels. Returns the next list. */
#if DUAL_MULTIPLY
{{ dual_loop("pair_sums", [
    "ldrd r12, lr, [r1]\\n smlabb r4, r12, r3, r4\\n smlabb r5, lr, r3, r5",
    "smlatt r8, r12, r3, r8\\n smlatt r9, lr, r3, r9",
    "ldrd r12, lr, [r1, #8]\\n smlabb r6, r12, r3, r6\\n smlabb r7, lr, r3, r7",
    "smlatt r10, r12, r3, r10\\n smlatt r11, lr, r3, r11",
]) }}
#else
{{ plain_loop("pair_sums", [
    "ADD(s0, first, 0), ADD(s1, first, 2), ADD(s2, first, 4), ADD(s3, first, 6);",
    "ADD(s4, second, 1), ADD(s5, second, 3), ADD(s6, second, 5), ADD(s7, second, 7);",
]) }}
#endif

{% endif %}
{% if uses("MASKED_LINEAR") %}
APART bytes masked_sum(bytes entry, const value *x, int inputs, int32_t *result) {
    uint32_t sum = 0;
    for (; inputs > 0; inputs -= 8, x += 8) {
        const unsigned mask = *entry++;
{% for n in range(8) %}
        if (mask & {{ 2 ** n }}) ADD(sum, (int8_t)*entry++, {{ n }});
{% endfor %}
    }
    *result = (int32_t)sum;
    return entry;
}

{% endif %}
{% if uses("SPARSE_LINEAR") %}
APART bytes sparse_sum(bytes entry, const value *x, int inputs, int32_t *result) {
    uint32_t sum = 0;
    for (inputs = -1; *entry; entry += 2) ADD(sum, (int8_t)entry[1], inputs += entry[0]);
    *result = (int32_t)sum;
    return entry + 1;
}

{% endif %}
