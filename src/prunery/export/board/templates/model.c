/* Written by prunery for a microcontroller. It uses no floating point, and allocates nothing. */
{% include "layout.c" %}

#include "model.h"

enum { {{ kinds | join(", ") }} };
enum { {{ functions | join(", ") }} };

static const uint32_t weights[] = {
{{ weights }}
};

static const tensor tensors[] = {
{% for each in tables.tensors %}
    { {{ each | join(", ") }} },
{% endfor %}
};

static const step steps[] = {
{% for each in tables.steps %}
    { {{ each | join(", ") }} },
{% endfor %}
};

/* Twice a step's number, plus one for its first call. */
static const uint{{ 8 * tables.call_bytes }}_t calls[] = {
{{ calls }}
};

const char *const {{ name }}_classes[] = {
{% for each in classes %}
    "{{ each }}",
{% endfor %}
};

{{ frame_code }}
{% include "sums.c" %}
{% include "kernels.c" %}
/* A frame, or else a picture that is fitted already. */
typedef struct {{ name }}_source {
    const {{ name }}_frame *frame;
    const uint8_t *fitted;
    spread seen;
} source;

APART void input(const step *s, word32 *arena, int y, source *from) {
    enum { ROW = {{ NAME }}_WIDTH * {{ NAME }}_CHANNELS };
    uint8_t *const room = (uint8_t *)(arena + s->scratch), *const resized = room + {{ frame_room_bytes }};
    for (const int stop = y + s->rows; y < stop; y++) {
        const uint8_t *const row = from->frame ? resized : from->fitted + y * ROW;
        if (from->frame) fitted_row(from->frame, y, resized, room), spread_add(&from->seen, row);
        for (unsigned c = 0; c < {{ NAME }}_CHANNELS; c++) {
            const int32_t gain = TABLE(levels, s)[c].gain, offset = TABLE(levels, s)[c].offset;
            value *to = channel_of(row_of(arena, tensors, y), tensors->plane, c);
            for (unsigned n = c; n < ROW; n += {{ NAME }}_CHANNELS, to += 2)
                *to = (value)((row[n] * gain + offset) >> 12);
        }
    }
}

INLINE void run_call(unsigned call, word32 *arena, source *from) {
    const step *const s = steps + (call >> 1);
    counter *const done = (counter *)arena + (call >> 1);
    const int y = call & 1 ? 0 : *done;
    *done = (counter)(y + s->rows);
    if (s->kind == INPUT) input(s, arena, y, from);
{% for kinds, statement in (
    ("POINTWISE", "pointwise(s, arena, y)"),
    ("CONV", "conv(s, arena, y)"),
    ("DEPTHWISE", "depthwise(s, arena, y)"),
    ("MASKED_LINEAR", "linear(s, arena, masked_sum)"),
    ("SPARSE_LINEAR", "linear(s, arena, sparse_sum)"),
    ("SUM PRODUCT", "combine(s, arena, y)"),
    ("MEAN", "mean(s, arena, y)"),
    ("LARGEST", "largest(s, arena, y)"),
    ("NARROW WIDEN", "narrow_or_widen(s, arena, y)"),
) if uses(kinds) %}
    else if (s->kind == {{ kinds.split() | join(" || s->kind == ") }}) {{ statement }};
{% endfor %}
}

/* One output speaks for the second of two classes. */
INLINE int32_t logit(const word32 *arena, int n) {
    const value *const logits = (const value *)(arena + {{ logits_at }});
    return {{ "n ? logits[0] : 0" if outputs == 1 else "logits[n]" }};
}

/* The chance of a class whose logit is `behind` the best, if the best has 32768. */
APART uint32_t odds(uint32_t behind) {
    /* Halvings, with 12 bits after the point. The cubic is 2 to the minus their fraction. */
    const uint32_t halvings = behind * {{ halving[0] }}u >> {{ halving[1] }}, x = halvings & 4095;
    if (halvings >> 12 > 15) return 0;
    return (32768 - (x * (22664 - (x * (7586 - (x * 1306 >> 12)) >> 12)) >> 12)) >> (halvings >> 12);
}

/* The likeliest class, and the sum of all the classes' odds. */
APART int likeliest(word32 *arena, source *from, uint32_t *sum) {
    int best = 0;
    for (size_t n = 0; n < sizeof calls / sizeof *calls; n++) run_call(calls[n], arena, from);
    for (int n = 1; n < {{ NAME }}_CLASSES; n++)
        if (logit(arena, n) > logit(arena, best)) best = n;
    *sum = 0;
    for (int n = 0; n < {{ NAME }}_CLASSES; n++)
        *sum += odds((uint32_t)(logit(arena, best) - logit(arena, n)));
    return best;
}

int {{ name }}_classify(const {{ name }}_frame *frame, {{ name }}_answer *answer, void *arena) {
    source from;
    uint32_t sum = 0;
    /* Volatile, or gcc would call memset. */
    for (size_t n = 0; n < sizeof from; n++) ((volatile unsigned char *)&from)[n] = 0;
    from.frame = frame;
    const int best = frame_is_valid(frame) ? likeliest((word32 *)arena, &from, &sum) : -1;
    if (answer) {
        answer->index = best;
        answer->sure = sum && sum <= {{ most_sure_sum }}u && !is_blank(&from.seen);
        answer->per_mille = sum ? (int)((32768000u + sum / 2) / sum) : 0;
    }
    return best;
}

int {{ name }}_predict(const uint8_t *pixels_hwc, float *probabilities, void *arena) {
    source from;
    uint32_t sum;
    from.frame = 0, from.fitted = pixels_hwc;
    const int best = likeliest((word32 *)arena, &from, &sum);
    for (int n = 0; probabilities && n < {{ NAME }}_CLASSES; n++) {
        const uint32_t behind = (uint32_t)(logit((word32 *)arena, best) - logit((word32 *)arena, n));
        /* The bits of a float, from a fraction of 65536. */
        uint32_t fraction = (odds(behind) << 16) / sum << 7, exponent = 127;
        while (fraction && fraction < 1u << 23) fraction <<= 1, exponent--;
        ((word32 *)probabilities)[n] = fraction ? exponent << 23 | (fraction & 0x7fffff) : 0;
    }
    return best;
}
