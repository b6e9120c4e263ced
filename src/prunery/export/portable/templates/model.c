/* Written by prunery: the calls and tables that its engine plans for this model. */
{% include "prelude.c" %}

#include "model.h"

#if {{ NAME }}_ARENA_BYTES > PTRDIFF_MAX || {{ table_bytes }} > PTRDIFF_MAX
#error "The model is too large for this processor's addresses."
#endif

{% if packed %}
#if VECTOR_BYTES
{% endif %}
static const uint32_t stored_tables[] ALIGNED = {
{{ tables }}
};
{% if packed %}
#else
/* Without vectors, memory is likely to be short: each step unpacks its tables into the arena. */
static const uint32_t stored_tables[] = {
{{ packed }}
};

{% include "unpack.c" %}
#endif
{% endif %}

{% for vector_bytes, code in variants.items() %}
#{{ "if" if loop.first else "elif" }} VECTOR_BYTES == {{ vector_bytes }}
{{ code }}
{% endfor %}
#endif

const char *const {{ name }}_classes[] = {
{% for each in classes %}
    "{{ each }}",
{% endfor %}
};

void {{ name }}_run(const float *normalised_chw, float *logits, void *arena) {
    unsigned char *memory = (unsigned char *)arena;
    COPY(memory + {{ input.start }}, normalised_chw, {{ input.stop - input.start }});
    run_steps(memory, (bytes)stored_tables);
    COPY(logits, memory + {{ output.start }}, {{ output.stop - output.start }});
}

{% if predicts %}
/* Writes one row of the network's input. */
static void normalise_row(const uint8_t *row_hwc, size_t y, unsigned char *memory) {
    static const float mean[] = {{ NAME }}_MEAN, deviation[] = {{ NAME }}_STD;
    const size_t channels = {{ NAME }}_CHANNELS, height = {{ NAME }}_HEIGHT, width = {{ NAME }}_WIDTH;
    for (size_t c = 0; c < channels; c++)
        for (size_t x = 0; x < width; x++)
            STORE(float, ((float)row_hwc[x * channels + c] / 255 - mean[c]) / deviation[c],
                  memory + {{ input.start }} + 4 * ((c * height + y) * width + x));
}

static float score_of(bytes memory, int index) {
{% if outputs == 1 %}
    /* The one output speaks for the second class. */
    LOAD(float, second, memory + {{ output.start }});
    return index ? second : {{ "0" if ending == "logits" else "1 - second" }};
{% else %}
    LOAD(float, score, memory + {{ output.start }} + 4 * (size_t)index);
    return score;
{% endif %}
}

{% set has_softmax = ending == "logits" or confidence.temperature != 1 %}
{% if has_softmax %}
{{ exponential }}

static float logit_of(bytes memory, int index) {
{% if ending == "logits" %}
    return score_of(memory, index);
{% else %}
    const float probability = score_of(memory, index);
    return probability > 0 ? logf(probability) : {{ least_logit }};
{% endif %}
}

{% endif %}
/* Runs the network, and returns the likeliest class or -1. `top` gets its probability. */
static int likeliest(unsigned char *memory, float *probabilities, float *top) {
    run_steps(memory, (bytes)stored_tables);
    int best = 0;
    for (int n = 0; n < {{ NAME }}_CLASSES; n++) {
        if (!isfinite(score_of(memory, n))) return -1;
        if (score_of(memory, n) > score_of(memory, best)) best = n;
    }
{% if has_softmax %}
    float total = 0;
    for (int n = 0; n < {{ NAME }}_CLASSES; n++) {
        float power = (logit_of(memory, n) - logit_of(memory, best)) / {{ temperature }};
        exponential((bytes)&power);
        total += power;
        if (probabilities) probabilities[n] = power;
    }
    for (int n = 0; probabilities && n < {{ NAME }}_CLASSES; n++) probabilities[n] /= total;
    *top = 1 / total;
{% else %}
    for (int n = 0; probabilities && n < {{ NAME }}_CLASSES; n++) probabilities[n] = score_of(memory, n);
    *top = score_of(memory, best);
{% endif %}
    return best;
}

int {{ name }}_predict(const uint8_t *pixels_hwc, float *probabilities, void *arena) {
    unsigned char *memory = (unsigned char *)arena;
    float top;
    for (size_t y = 0; y < {{ NAME }}_HEIGHT; y++)
        normalise_row(pixels_hwc + y * {{ NAME }}_WIDTH * {{ NAME }}_CHANNELS, y, memory);
    return likeliest(memory, probabilities, &top);
}
{% else %}
int {{ name }}_predict(const uint8_t *pixels_hwc, float *probabilities, void *arena) {
    (void)pixels_hwc, (void)probabilities, (void)arena;
    return -1;
}
{% endif %}

{% if frame_code %}
{{ frame_code }}
{% endif %}
int {{ name }}_classify(const {{ name }}_frame *frame, {{ name }}_answer *answer, void *arena) {
    if (answer) answer->index = -1, answer->sure = answer->per_mille = 0;
{% if frame_code %}
    if (!frame_is_valid(frame)) return -1;
    unsigned char *memory = (unsigned char *)arena, *row = memory + {{ frame_row }};
    spread seen = { {0}, {0} };
    for (int y = 0; y < {{ NAME }}_HEIGHT; y++) {
        fitted_row(frame, y, row, memory + {{ frame_room }});
        spread_add(&seen, row);
        normalise_row(row, (size_t)y, memory);
    }
    float top;
    const int best = likeliest(memory, NULL, &top);
    if (best < 0 || !answer) return best;
    answer->index = best;
    answer->sure = top >= {{ threshold }} && !is_blank(&seen);
    answer->per_mille = (int)(1000 * top + 0.5f);
    return best;
{% else %}
    (void)frame, (void)arena;
    return -1;
{% endif %}
}
