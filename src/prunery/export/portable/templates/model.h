/* Written by prunery. Compile model.c with it, as C99 or C++, with optimisation on. */
#ifndef {{ NAME }}_PRUNERY_H
#define {{ NAME }}_PRUNERY_H

#include <stdint.h>

#define {{ NAME }}_CHANNELS {{ shape[0] }}
#define {{ NAME }}_HEIGHT {{ shape[1] }}
#define {{ NAME }}_WIDTH {{ shape[2] }}
#define {{ NAME }}_CLASSES {{ classes | length }}
/* The floats that {{ name }}_run gives: for most models, one for each class. */
#define {{ NAME }}_OUTPUTS {{ outputs }}
/* The caller owns the arena: this many bytes, aligned to 64, for one call at a time. */
#define {{ NAME }}_ARENA_BYTES {{ arena_bytes }}

/* {{ fitting_words }} */
{% if preprocess %}
{% if resize | length == 1 %}
#define {{ NAME }}_RESIZE_SHORTER_SIDE {{ resize[0] }}
{% elif resize %}
#define {{ NAME }}_RESIZE_ROWS {{ resize[0] }}
#define {{ NAME }}_RESIZE_COLUMNS {{ resize[1] }}
{% endif %}
/* {{ name }}_run takes (pixel / 255 - mean) / deviation, channel by channel. */
#define {{ NAME }}_MEAN { {{ preprocess.mean }} }
#define {{ NAME }}_STD { {{ preprocess.std }} }
{% endif %}

#ifdef __cplusplus
extern "C" {
#endif

/* {{ output_words }} */
void {{ name }}_run(const float *normalised_chw, float *logits, void *arena);

{% if predicts %}
/* Takes a picture that is fitted as above, and returns its likeliest class, or -1 if the outputs
   are NaN or infinite. `probabilities` gets {{ NAME }}_CLASSES calibrated ones, or may be null. */
{% else %}
/* Always returns -1: this model records no normalisation, or gives no class scores. */
{% endif %}
int {{ name }}_predict(const uint8_t *pixels_hwc, float *probabilities, void *arena);

{{ frame_declarations }}
/* In UTF-8. */
extern const char *const {{ name }}_classes[];

#ifdef __cplusplus
}
#endif

#endif
