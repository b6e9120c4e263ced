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
{% if ending == "logits" %}
{{ exponential }}

{% endif %}
int {{ name }}_predict(const uint8_t *pixels_hwc, float *probabilities, void *arena) {
    static const float mean[] = {{ NAME }}_MEAN, deviation[] = {{ NAME }}_STD;
    const size_t channels = {{ NAME }}_CHANNELS, pixels = (size_t){{ NAME }}_HEIGHT * {{ NAME }}_WIDTH;
    unsigned char *memory = (unsigned char *)arena;
    for (size_t c = 0; c < channels; c++)
        for (size_t p = 0; p < pixels; p++)
            STORE(float, ((float)pixels_hwc[p * channels + c] / 255 - mean[c]) / deviation[c],
                  memory + {{ input.start }} + 4 * (c * pixels + p));
    run_steps(memory, (bytes)stored_tables);
{% if outputs == 1 %}
    /* The one output speaks for the second class. */
    LOAD(float, second, memory + {{ output.start }});
    const float both[] = { {{ "0" if ending == "logits" else "1 - second" }}, second };
    bytes scores = (bytes)both;
{% else %}
    bytes scores = memory + {{ output.start }};
{% endif %}
    int best = 0;
    LOAD(float, top, scores);
    for (int n = 0; n < {{ NAME }}_CLASSES; n++) {
        LOAD(float, score, scores + 4 * n);
        if (!isfinite(score)) return -1;
        if (score > top) top = score, best = n;
    }
    if (!probabilities) return best;
    COPY(probabilities, scores, sizeof(float) * {{ NAME }}_CLASSES);
{% if ending == "logits" %}
    float total = 0;
    for (int n = 0; n < {{ NAME }}_CLASSES; n++) {
        exponential((bytes)(probabilities + n), -top);
        total += probabilities[n];
    }
    for (int n = 0; n < {{ NAME }}_CLASSES; n++) probabilities[n] /= total;
{% endif %}
    return best;
}
{% else %}
int {{ name }}_predict(const uint8_t *pixels_hwc, float *probabilities, void *arena) {
    (void)pixels_hwc, (void)probabilities, (void)arena;
    return -1;
}
{% endif %}
