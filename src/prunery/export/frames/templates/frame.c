{% set channels, height, width = shape %}
/* Pillow's {{ resample }} resize, a row at a time and in integers. */

/* Another model's types have these names too. */
#ifdef __cplusplus
namespace {
#endif

/* Places along an axis count in a unit that makes them whole numbers: the frame's pixels are
   `pitch` apart, and the fitted ones `step`, from `origin` on. No window reaches pixel `end`. */
typedef struct {
    int32_t end, pitch, step, origin, reach;
{% if has_margins %}
    int32_t first_filled, filled;
{% endif %}
    /* `gain` makes a distance the filter's argument, with 28 bits after the point. `shift` keeps
       the sum of a window's weights near 16 bits. */
    int32_t gain, shift;
} fitting_axis;

/* `sums` holds the frame's columns from `first_column` up to `end_column`, each reduced to the one
   row, in sixteenths of a level. `weights` does that to the `rows` from `top` on. */
typedef struct {
    fitting_axis across, down;
    int32_t top, rows, first_column, end_column;
    int16_t sums[{{ columns }} * 3], weights[{{ most_rows }}];
} fitting_room;

typedef char fitting_room_has_its_size[sizeof(fitting_room) <= {{ room_bytes }} ? 1 : -1];

static int bytes_a_pixel(const {{ name }}_frame *frame) {
    return frame->format == {{ NAME }}_RGB888 ? 3 : frame->format == {{ NAME }}_GREY ? 1 : 2;
}

static size_t bytes_a_row(const {{ name }}_frame *frame) {
    return (size_t)(frame->row_bytes ? frame->row_bytes : frame->width * bytes_a_pixel(frame));
}

static int frame_is_valid(const {{ name }}_frame *frame) {
    if (!frame || !frame->pixels || (unsigned)frame->format > {{ NAME }}_GREY) return 0;
    const int32_t width = frame->width, height = frame->height;
    if (width < 1 || width > {{ NAME }}_LONGEST_FRAME_SIDE) return 0;
    if (height < 1 || height > {{ NAME }}_LONGEST_FRAME_SIDE) return 0;
{% if resize | length == 1 %}
    if (width > height * {{ NAME }}_LONGEST_FRAME_RATIO) return 0;
    if (height > width * {{ NAME }}_LONGEST_FRAME_RATIO) return 0;
{% endif %}
    return !frame->row_bytes || frame->row_bytes >= width * bytes_a_pixel(frame);
}

/* The first of the frame's pixels past a place, within the frame. */
static inline int32_t pixel_after(const fitting_axis *axis, int32_t place) {
    if (place < 0) return 0;
    const int32_t pixel = (int32_t)((uint32_t)place / (uint32_t)axis->pitch) + 1;
    return pixel < axis->end ? pixel : axis->end;
}

/* `from` pixels become `to`. That gives `scaled` of them, of which the middle `kept` stay. */
static void plan_axis(fitting_axis *axis, int32_t size, int32_t from, int32_t to, int32_t scaled,
                      int32_t kept) {
    const int32_t spare = scaled - kept, half = (spare - (spare & 1)) / 2;
    /* Python rounds a half to the even number. */
    const int32_t skipped = half + (spare & half & 1);
{% if resample == "nearest" %}
    const int32_t wider = to;
{% else %}
    const int32_t wider = from > to ? from : to;
{% endif %}
    axis->end = size, axis->pitch = 2 * to, axis->step = 2 * from;
    axis->origin = (size - 1) * to + (2 * skipped + 1 - scaled) * from;
    /* Pillow does not filter an axis that at most loses whole pixels. */
    axis->reach = from == to && !((size - scaled) & 1) ? to : {{ span }} * wider;
{% if has_margins %}
    axis->first_filled = -skipped, axis->filled = scaled;
{% endif %}
    axis->end = pixel_after(axis, axis->origin + (kept - 1) * axis->step + axis->reach);
    axis->gain = ((int32_t)1 << 27) / wider, axis->shift = 12;
    for (; to < wider; to *= 2) axis->shift++;
}

static void plan_axes(const {{ name }}_frame *frame, fitting_room *room) {
    const int32_t width = frame->width, height = frame->height;
{% if not resize %}
    const int is_wide = width * {{ height }} >= height * {{ width }};
    const int32_t from = is_wide ? height : width, to = is_wide ? {{ height }} : {{ width }};
    plan_axis(&room->across, width, from, to, {{ width }}, {{ width }});
    plan_axis(&room->down, height, from, to, {{ height }}, {{ height }});
{% else %}
{% if resize | length == 1 %}
    const int32_t shorter = width < height ? width : height;
    const int32_t across = {{ resize[0] }} * width / shorter, down = {{ resize[0] }} * height / shorter;
{% else %}
    const int32_t across = {{ resize[1] }}, down = {{ resize[0] }};
{% endif %}
    plan_axis(&room->across, width, width, across, across, {{ width }});
    plan_axis(&room->down, height, height, down, down, {{ height }});
{% endif %}
}

{% if has_margins %}
static inline int is_margin(const fitting_axis *axis, int32_t n) {
    return (uint32_t)(n - axis->first_filled) >= (uint32_t)axis->filled;
}

{% endif %}
static inline int32_t weight_at(int32_t x, int32_t shift) {
{% if resample in ("nearest", "box") %}
    (void)x;
    return (int32_t)1 << (28 - shift);
{% elif resample == "bilinear" %}
    return (((int32_t)1 << 28) - (x < 0 ? -x : x)) >> shift;
{% else %}
    /* Every 32nd, with 14 bits after the point. */
    static const int16_t samples[] = {
{{ samples }}
    };
    const int32_t distance = x < 0 ? -x : x, part = distance >> 9 & 16383;
    const int16_t *around = samples + (distance >> 23);
    return (around[0] * (16384 - part) + around[1] * part + ((int32_t)1 << (shift - 1))) >> shift;
{% endif %}
}

/* The weights add up to 16384 exactly, since each takes over what the last one's rounding left. */
static void weigh_rows(int y, fitting_room *room) {
    const fitting_axis *down = &room->down;
    const int32_t centre = down->origin + y * down->step;
    room->top = pixel_after(down, centre - down->reach);
    room->rows = pixel_after(down, centre + down->reach) - room->top;
    const int32_t start = (room->top * down->pitch - centre) * down->gain;
    const int32_t step = down->pitch * down->gain;
    int32_t total = 0, rest = 0;
    for (int32_t n = 0, at = start; n < room->rows; n++, at += step) total += weight_at(at, down->shift);
    for (int32_t n = 0, at = start; n < room->rows; n++, at += step) {
        rest += weight_at(at, down->shift) * 16384;
        room->weights[n] = (int16_t)(rest / total);
        rest %= total;
    }
}

/* Inlined, its loops would run out of registers. */
#if defined(__GNUC__)
__attribute__((noinline))
#endif
static void sum_columns(const {{ name }}_frame *frame, int32_t first, fitting_room *room) {
    const int32_t left = room->across.end - first, count = left < {{ columns }} ? left : {{ columns }};
    const size_t stride = bytes_a_row(frame);
    const uint8_t *column = (const uint8_t *)frame->pixels + (size_t)room->top * stride +
                            (size_t)first * (size_t)bytes_a_pixel(frame);
    const int16_t *const last = room->weights + room->rows - 1;
    int16_t *sum = room->sums, *const end = sum + 3 * count;
    room->first_column = first, room->end_column = first + count;
{% macro down_the_column(statement) %}
            const uint8_t *pixel = column;
            for (const int16_t *next = room->weights;; pixel += stride) {
                const int32_t weight = *next;
                {{ statement }}
                if (next++ == last) break;
            }
{%- endmacro %}
    if (frame->format == {{ NAME }}_RGB888)
        for (; sum != end; sum += 3, column += 3) {
            int32_t red = 0, green = 0, blue = 0;
{{ down_the_column("red += weight * pixel[0], green += weight * pixel[1], blue += weight * pixel[2];") }}
            sum[0] = (int16_t)(red >> 10), sum[1] = (int16_t)(green >> 10), sum[2] = (int16_t)(blue >> 10);
        }
    else if (frame->format == {{ NAME }}_GREY)
        for (; sum != end; sum += 3, column++) {
            int32_t grey = 0;
{{ down_the_column("grey += weight * pixel[0];") }}
            sum[0] = sum[1] = sum[2] = (int16_t)(grey >> 10);
        }
    /* Green is what red and blue leave of the whole word. RGB565 drops each channel's low bits, so
       a value stands for the middle of 8 or 4 levels. */
{% for high, low in ((0, 1), (1, 0)) %}
    else{{ " if (frame->format == %s_RGB565)" % NAME if loop.first else "" }}
        for (; sum != end; sum += 3, column += 2) {
            int32_t red = 0, whole = 0, blue = 0;
{{ down_the_column("const int32_t word = (int32_t)pixel[%d] << 8 | pixel[%d];\n                red += weight * (word >> 11), whole += weight * word, blue += weight * (word & 31);" % (high, low)) }}
            sum[0] = (int16_t)((red >> 7) + 57), sum[2] = (int16_t)((blue >> 7) + 57);
            sum[1] = (int16_t)(((whole - red * 2048 - blue) >> 13) + 25);
        }
{% endfor %}
}

static inline uint8_t *put_pixel(uint8_t *to, uint32_t red, uint32_t green, uint32_t blue) {
{% if channels == 1 %}
    to[0] = (uint8_t)((19595 * red + 38470 * green + 7471 * blue + 32768) >> 16);
{% else %}
    to[0] = (uint8_t)red, to[1] = (uint8_t)green, to[2] = (uint8_t)blue;
{% endif %}
    return to + {{ channels }};
}

/* `inverse` is 2 to the 29th over the sum of the weights. */
static inline uint32_t level_of(int32_t sum, int32_t inverse) {
    const int32_t level = ((sum >> 12) * inverse + ((int32_t)1 << 20)) >> 21;
    return (uint32_t)(level < 0 ? 0 : level > 255 ? 255 : level);
}

{% if keeps_its_size %}
static void convert_row(const {{ name }}_frame *frame, int y, uint8_t *to) {
    const uint8_t *from = (const uint8_t *)frame->pixels + (size_t)y * bytes_a_row(frame);
    const uint8_t *const end = to + {{ width * channels }};
    const int high = frame->format == {{ NAME }}_RGB565_LE;
    if (frame->format == {{ NAME }}_RGB888)
        for (; to != end; from += 3) to = put_pixel(to, from[0], from[1], from[2]);
    else if (frame->format == {{ NAME }}_GREY)
        for (; to != end; from++) to = put_pixel(to, from[0], from[0], from[0]);
    else
        for (; to != end; from += 2) {
            const uint32_t word = (uint32_t)from[high] << 8 | from[1 - high];
            to = put_pixel(to, (word >> 8 & 248) + 4, (word >> 3 & 252) + 2, (word << 3 & 248) + 4);
        }
}

{% endif %}
/* Row `y` of the fitted picture. `memory` is {{ room_bytes }} bytes, aligned to 4, and keeps nothing. */
static void fitted_row(const {{ name }}_frame *frame, int y, uint8_t *row_hwc, void *memory) {
{% if keeps_its_size %}
    if (frame->width == {{ width }} && frame->height == {{ height }}) {
        convert_row(frame, y, row_hwc);
        return;
    }
{% endif %}
    fitting_room *room = (fitting_room *)memory;
    const fitting_axis *across = &room->across;
    plan_axes(frame, room);
{% if has_margins %}
    const int is_filled = !is_margin(&room->down, y);
    if (is_filled) weigh_rows(y, room);
{% else %}
    weigh_rows(y, room);
{% endif %}
    room->first_column = room->end_column = 0;
    for (int32_t x = 0; x < {{ width }}; x++) {
{% if has_margins %}
        if (!is_filled || is_margin(across, x)) {
            /* Volatile, or gcc would call memset. */
            for (int c = 0; c < {{ channels }}; c++) *(volatile uint8_t *)row_hwc++ = 0;
            continue;
        }
{% endif %}
        const int32_t centre = across->origin + x * across->step;
        const int32_t end = pixel_after(across, centre + across->reach);
        int32_t column = pixel_after(across, centre - across->reach);
        int32_t red = 0, green = 0, blue = 0, total = 0;
        /* More than once only for a window that is wider than `sums`. */
        do {
            if (end > room->end_column || column < room->first_column) sum_columns(frame, column, room);
            const int16_t *sum = room->sums + 3 * (column - room->first_column);
            int32_t at = (column * across->pitch - centre) * across->gain;
            column = end < room->end_column ? end : room->end_column;
            const int16_t *const stop = room->sums + 3 * (column - room->first_column);
            const int32_t step = across->pitch * across->gain, shift = across->shift;
            do {
                const int32_t weight = weight_at(at, shift);
                red += weight * sum[0], green += weight * sum[1], blue += weight * sum[2];
                total += weight, at += step, sum += 3;
            } while (sum != stop);
        } while (column < end);
        const int32_t inverse = ((int32_t)1 << 29) / total;
        row_hwc = put_pixel(row_hwc, level_of(red, inverse), level_of(green, inverse), level_of(blue, inverse));
    }
}

/* It starts as all zero bytes, and is given every fitted row once. */
typedef struct {
    uint64_t squares[{{ channels }}];
    uint32_t sums[{{ channels }}];
} spread;

static void spread_add(spread *seen, const uint8_t *row_hwc) {
    for (int c = 0; c < {{ channels }}; c++) {
        uint32_t sum = 0, squares = 0;
        for (int n = c; n < {{ width * channels }}; n += {{ channels }})
            sum += row_hwc[n], squares += (uint32_t)row_hwc[n] * row_hwc[n];
        seen->sums[c] += sum, seen->squares[c] += squares;
    }
}

static int is_blank(const spread *seen) {
    /* Variances, times the square of the number of pixels. */
    const uint64_t least = {{ least_variance }}u;
    for (int c = 0; c < {{ channels }}; c++)
        if (seen->squares[c] * {{ height * width }} - (uint64_t)seen->sums[c] * seen->sums[c] >= least) return 0;
    return 1;
}

#ifdef __cplusplus
}
#endif
