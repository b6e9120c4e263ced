typedef enum {
    {{ NAME }}_RGB888,    /* Three bytes: red, green, blue. */
    {{ NAME }}_RGB565,    /* Two bytes, the high one first, as camera sensors send them. */
    {{ NAME }}_RGB565_LE, /* The low byte first, as in a uint16_t of a little-endian processor. */
    {{ NAME }}_GREY       /* One byte. */
} {{ name }}_format;

/* A frame is upright, needs no alignment, and has from 1 to this many pixels each way. */
#define {{ NAME }}_LONGEST_FRAME_SIDE {{ longest_side }}
{% if resize | length == 1 %}
/* Its longer side is at most this many times its shorter one. */
#define {{ NAME }}_LONGEST_FRAME_RATIO {{ longest_ratio }}
{% endif %}

typedef struct {
    const void *pixels;
    int width, height;
    {{ name }}_format format;
    int row_bytes; /* From one row's start to the next one's, or 0 if rows have no gaps. */
} {{ name }}_frame;

typedef struct {
    int index;     /* The likeliest class. */
    int sure;      /* 0 if its probability is under the model's threshold, or the frame is blank. */
    int per_mille; /* Its calibrated probability, 0 to 1000. */
} {{ name }}_answer;

{% if takes_frames %}
/* Crops and resizes the frame as training did, and returns its likeliest class. For a bad frame,
   or outputs that are not finite, it returns -1 and answers {-1, 0, 0}. The frame is only read,
   and must lie outside the arena. `answer` may be null. */
{% else %}
/* Always returns -1: this model takes no pictures, or gives no class scores. */
{% endif %}
int {{ name }}_classify(const {{ name }}_frame *frame, {{ name }}_answer *answer, void *arena);
