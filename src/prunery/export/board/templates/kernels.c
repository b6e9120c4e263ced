{# A kernel for each kind of step. Each goes through the step's `rows`, from row `y` on. #}
#define LESSER(a, b) ((a) < (b) ? (a) : (b))
#define TABLE(type, s) ((const type *)(weights + (s)->table))
#define OUT(s) (tensors + ((s) - steps))

INLINE word32 *row_of(word32 *arena, const tensor *t, int y) {
    return arena + t->at + (unsigned)y % t->held * t->row_words;
}

/* A channel's values lie two apart. */
INLINE value *channel_of(word32 *row, uint32_t plane, unsigned channel) {
    return (value *)(row + (channel >> 1) * plane) + (channel & 1);
}

{% set activates = does("CLIP LEAKY HARDSWISH GATED CURVE") %}
{% if activates %}
/* `widen` bits take a value to the scale on which 32768 stands for 8. */
APART void activate(const step *s, value *v, int count, int widen) {
    const value *const end = v + 2 * count;
    (void)widen;
{% if does("CLIP") %}
    if (s->function == CLIP) {
        const int32_t low = s->low >> widen, high = s->high >> widen;
        do *v = (value)(*v < low ? low : LESSER(*v, high));
        while ((v += 2) != end);
    }
{% endif %}
{% if does("LEAKY") %}
    if (s->function == LEAKY) {
        const int32_t slope = s->low;
        do *v = (value)(*v < 0 ? saturated((*v * slope + 16384) >> 15) : *v);
        while ((v += 2) != end);
    }
{% endif %}
{% if does("HARDSWISH") %}
    if (s->function == HARDSWISH) {
        const int shift = 14 - widen;
        do *v = (value)((*v * rectified((*v * 21845 >> shift) + 16384) + 16384) >> 15);
        while ((v += 2) != end);
    }
{% endif %}
{% if does("GATED CURVE") %}
    if (s->function >= GATED) {
        const value *const curve = (const value *)(weights + s->low) + 64;
        const int gated = s->function == GATED;
        do {
            const int32_t x = saturated(*v * (1 << widen));
            const value *const left = curve + (x >> 9);
            const int32_t y = left[0] + (((left[1] - left[0]) * (x & 511) + 256) >> 9);
            *v = (value)(gated ? (*v * y + 16384) >> 15 : y);
        } while ((v += 2) != end);
    }
{% endif %}
}

{% endif %}
{% macro activated(at, count, widen) -%}
{{ "if (s->function > RELU) activate(s, %s, %s, %s);" % (at, count, widen) if activates }}
{%- endmacro %}
{% macro finish(name, most) %}
INLINE void {{ name }}(const int32_t *sums, int count, value *to, scaling by, int relu) {
{% for limit in ("rectified", "saturated") %}
    {{ "if (relu)" if loop.first else "else" }} switch (count) {
{% for n in range(most, 0, -1) %}
        {{ "default" if loop.first else "case %d" % n }}: to[{{ 2 * n - 2 }}] = (value){{ limit }}(scaled(sums[{{ n - 1 }}], by));{{ " /* fall through */" if n > 1 }}
{% endfor %}
    }
{% endfor %}
}
{%- endmacro %}
{% if has_fine_weights %}
typedef bytes summer(bytes, const word32 *, int, int32_t *);

/* Weights of over 8 bits have a second list, with their low bits. */
APART bytes refine(const step *s, summer *sum, bytes entry, const word32 *in, int stride, int32_t *sums) {
    int32_t low[8];
    entry = sum(entry, in, stride, low);
    for (int n = 0; n < 8; n++)
        sums[n] = (int32_t)(((uint32_t)sums[n] << s->fine_bits) + (uint32_t)low[n]);
    return entry;
}

{% endif %}
{% if uses("CONV DEPTHWISE") %}
/* Copies what lies under a window to the step's scratch: for each pair and each of `rows`, a line
   for each phase of the stride. Later pairs keep the padding of the first ones. */
APART void stage(const step *s, word32 *arena, int pair, int pairs, int top, int rows, int left) {
    const tensor *const in = tensors + s->in;
    const int length = s->line_words, stride = s->stride_across, apart = rows * s->phases * length;
    const uint32_t plane = in->plane;
    word32 *const scratch = arena + s->scratch;
    const int is_inside = top >= 0 && top + rows <= in->height && left >= 0 &&
                          left + (length - 1) * stride + s->phases <= in->width;
    if (!pair && !is_inside) {
        /* Not a constant, or gcc would call memset. */
        const word32 zero = (word32)s->fill;
        word32 *to = scratch, *const end = scratch + pairs * apart;
        while ((end - to) & 3) *to++ = zero;
        for (; to != end; to += 4) to[0] = zero, to[1] = zero, to[2] = zero, to[3] = zero;
    }
    const int first_row = top < 0 ? -top : 0, end_row = LESSER(rows, in->height - top);
    for (int phase = 0; phase < s->phases; phase++, left++) {
        int start = 0, stop = length;
        while (start < length && left + start * stride < 0) start++;
        while (stop > start && left + (stop - 1) * stride >= in->width) stop--;
        const int count = stop - start;
        for (int row = first_row; count && row < end_row; row++) {
            const word32 *first = row_of(arena, in, top + row) + pair * plane + (left + start * stride);
            word32 *line = scratch + (row * s->phases + phase) * length + start;
            for (int n = pairs; n; n--, first += plane, line += apart) {
                const word32 *from = first;
                word32 *to = line, *const end = line + count;
                if (count & 1) *to++ = *from, from += stride;
                for (; to != end; to += 2, from += 2 * stride) to[0] = from[0], to[1] = from[stride];
            }
        }
    }
}

{% endif %}
{% if uses("POINTWISE CONV") %}
{{ finish("finish_eight", 8) }}

/* Every filter, at `count` pixels in a row. */
APART void filters(const step *s, const word32 *in, int stride, word32 *out, int count) {
    const filter *f = TABLE(filter, s);
    const uint32_t plane = OUT(s)->plane;
    bytes entries = (bytes)(f + s->channels), next;
    for (unsigned c = 0; c < s->channels; c++, f++, entries = next) {
        const scaling by = scaling_of(f);
        value *const to = channel_of(out, plane, c);
        int x = 0;
        do {
            int32_t sums[8];
            next = filter_sums(entries, in + x, stride, sums);
{% if has_fine_weights %}
            if (s->fine_bits) next = refine(s, filter_sums, next, in + x, stride, sums);
{% endif %}
            finish_eight(sums, count - x, to + 2 * x, by, s->function == RELU);
        } while ((x += 8) < count);
        {{ activated("to", "count", "f->widen") }}
    }
}

{% endif %}
{% if uses("POINTWISE") %}
static void pointwise(const step *s, word32 *arena, int y) {
    const tensor *const in = tensors + s->in;
    filters(s, row_of(arena, in, y), (int)in->plane, row_of(arena, OUT(s), y), s->rows * in->width);
}

{% endif %}
{% if uses("CONV") %}
APART void conv(const step *s, word32 *arena, int y) {
    const tensor *const out = OUT(s);
    for (const int stop = y + s->rows; y < stop; y++)
        for (int x = 0; x < out->width; x += 8) {
            const int top = y * s->stride_down - s->top, left = x * s->stride_across - s->left;
            stage(s, arena, 0, s->staged_pairs, top, s->span_down, left);
            word32 *const to = row_of(arena, out, y) + x;
            filters(s, arena + s->scratch, s->line_words, to, LESSER(8, out->width - x));
        }
}

{% endif %}
{% if uses("DEPTHWISE") %}
{{ finish("finish_four", 4) }}

/* One staged pair, of which the last may have only one channel. Returns the next list. */
APART bytes window_pair(const step *s, bytes entries, const word32 *in, value *to, unsigned channel) {
    const filter *const f = TABLE(filter, s) + channel;
    const int both = channel + 1 < s->channels, width = OUT(s)->width, relu = s->function == RELU;
    const scaling first = scaling_of(f), second = scaling_of(f + both);
    bytes next = entries;
    for (int row = 0; row < s->rows; row++, in += s->stride_down * s->phases * s->line_words)
        for (int x = 0; x < width; x += 4) {
            int32_t sums[8];
            next = pair_sums(entries, in + x, 1, sums);
{% if has_fine_weights %}
            if (s->fine_bits) next = refine(s, pair_sums, next, in + x, 1, sums);
{% endif %}
            finish_four(sums, width - x, to + 2 * (row * width + x), first, relu);
            finish_four(sums + 4, width - x, to + 2 * (row * width + x) + 1, second, relu);
        }
{% if activates %}
    for (int n = 0; n <= both; n++) {{ activated("to + n", "s->rows * width", "f[n].widen") }}
{% endif %}
    return next;
}

APART void depthwise(const step *s, word32 *arena, int y) {
    const int pairs = (s->channels + 1) / 2, rows = (s->rows - 1) * s->stride_down + s->span_down;
    bytes entries = (bytes)(TABLE(filter, s) + s->channels);
    word32 *to = row_of(arena, OUT(s), y);
    for (int pair = 0; pair < pairs;) {
        const int stop = LESSER(pairs, pair + s->staged_pairs);
        const word32 *in = arena + s->scratch;
        stage(s, arena, pair, stop - pair, y * s->stride_down - s->top, rows, -s->left);
        for (; pair < stop; pair++, in += rows * s->phases * s->line_words, to += OUT(s)->plane)
            entries = window_pair(s, entries, in, (value *)to, 2 * (unsigned)pair);
    }
}

{% endif %}
{% if uses("MASKED_LINEAR SPARSE_LINEAR") %}
APART void linear(const step *s, word32 *arena, bytes sum_of(bytes, const value *, int, int32_t *)) {
    const tensor *const in = tensors + s->in;
    const value *const x = (const value *)(arena + in->at);
    const int inputs = ((steps[s->in].channels + 1) & ~1) * in->height * in->width;
    const filter *f = TABLE(filter, s);
    bytes entries = (bytes)(f + s->channels);
    value *to = (value *)(arena + OUT(s)->at);
    for (int c = 0; c < s->channels; c++, f++, to++) {
        int32_t sum, low;
        entries = sum_of(entries, x, inputs, &sum);
        if (s->fine_bits) {
            entries = sum_of(entries, x, inputs, &low);
            sum = (int32_t)(((uint32_t)sum << s->fine_bits) + (uint32_t)low);
        }
        sum = saturated(scaled(sum, scaling_of(f)));
        *to = (value)(s->function == RELU && sum < 0 ? 0 : sum);
        {{ activated("to", "1", "f->widen") }}
    }
}

{% endif %}
{% if uses("SUM PRODUCT") %}
/* The second operand may be one pixel that serves all. */
APART void combine(const step *s, word32 *arena, int y) {
    const tensor *const in = tensors + s->in, *const other = tensors + s->other, *const out = OUT(s);
    word32 *const as = row_of(arena, in, y), *const bs = row_of(arena, other, y);
    word32 *const row = row_of(arena, out, y);
    const int count = s->rows * out->width, onward = other->width * other->height > 1 ? 2 : 0;
    const terms *t = TABLE(terms, s);
    for (unsigned c = 0; c < s->channels; c++, t++) {
        const value *a = channel_of(as, in->plane, t->a), *b = channel_of(bs, other->plane, t->b);
        value *const first = channel_of(row, out->plane, c), *to = first;
        const value *const end = first + 2 * count;
        const int32_t of_a = t->of_a, of_b = t->of_b, bias = t->bias, shift = t->shift;
        const int32_t half = 1 << shift >> 1;
{% for kind, formula in (("SUM", "((*a * of_a + *b * of_b + half) >> shift) + bias"),
                         ("PRODUCT", "(*a * (*b * of_b + bias) + half) >> shift")) if uses(kind) %}
        if (s->kind == {{ kind }} && s->function == RELU)
            do *to = (value)rectified({{ formula }}), a += 2, b += onward;
            while ((to += 2) != end);
        else if (s->kind == {{ kind }})
            do *to = (value)saturated({{ formula }}), a += 2, b += onward;
            while ((to += 2) != end);
{% endfor %}
        (void)of_a;
        {{ activated("first", "count", "t->widen") }}
    }
}

{% endif %}
{% if uses("MEAN") %}
APART void mean(const step *s, word32 *arena, int y) {
    const tensor *const in = tensors + s->in;
    word32 *const row = row_of(arena, in, y);
    total *const totals = (total *)(arena + OUT(s)->at);
    const int32_t pixels = in->height * in->width;
    for (unsigned c = 0; c < s->channels; c++) {
        const value *x = channel_of(row, in->plane, c), *const end = x + 2 * s->rows * in->width;
        int32_t sum = y ? totals[c] : 0;
        do sum += *x;
        while ((x += 2) != end);
        totals[c] = sum;
        if (y + s->rows < in->height) continue;
        /* With eight bits after the point. It lands on a total that has been used. */
        const uint32_t size = sum < 0 ? 0u - (uint32_t)sum : (uint32_t)sum, whole = size / pixels;
        const int shift = TABLE(uint8_t, s)[c];
        const int32_t fine = (int32_t)((whole << 8) + ((size - whole * pixels) << 8) / pixels);
        ((value *)totals)[c] = (value)saturated(((sum < 0 ? -fine : fine) + (1 << shift >> 1)) >> shift);
    }
}

{% endif %}
{% if uses("LARGEST") %}
APART void largest(const step *s, word32 *arena, int y) {
    const tensor *const in = tensors + s->in, *const out = OUT(s);
    for (const int stop = y + s->rows; y < stop; y++)
        for (int down = 0; down < s->span_down; down++) {
            const int row = y * s->stride_down - s->top + down;
            const int width = (unsigned)row < in->height ? in->width : 0;
            word32 *const from = row_of(arena, in, width ? row : 0), *const into = row_of(arena, out, y);
            for (unsigned c = 0; c < s->channels; c++) {
                const value *const x = channel_of(from, in->plane, c);
                value *to = channel_of(into, out->plane, c);
                for (int n = 0, left = -s->left; n < out->width; n++, left += s->stride_across, to += 2) {
                    int32_t most = down ? *to : -32768;
                    for (int at = left; at < left + s->span_across; at++) {
                        const int32_t found = (unsigned)at < (unsigned)width ? x[2 * at] : s->fill;
                        if (found > most) most = found;
                    }
                    *to = (value)most;
                }
            }
        }
}

{% endif %}
{% if uses("NARROW") %}
/* A narrow row has a byte for each value, and then its shift. Its pair's bytes lie between. */
APART void narrow_or_widen(const step *s, word32 *arena, int y) {
    const tensor *const wide = s->kind == NARROW ? tensors + s->in : OUT(s);
    const tensor *const narrow = s->kind == NARROW ? OUT(s) : tensors + s->in;
    const int length = 2 * wide->width;
    for (const int stop = y + s->rows; y < stop; y++) {
        word32 *const wides = row_of(arena, wide, y), *const narrows = row_of(arena, narrow, y);
        for (unsigned c = 0; c < s->channels; c++) {
            value *const x = channel_of(wides, wide->plane, c);
            signed char *const small = (signed char *)(narrows + (c >> 1) * narrow->plane) + (c & 1);
            if (s->kind == WIDEN) {
                const int unit = 1 << small[length];
                for (int n = 0; n < length; n += 2) x[n] = (value)(small[n] * unit);
                continue;
            }
            int bits = 0, shift = 0;
            for (int n = 0; n < length; n += 2) bits |= x[n] ^ (x[n] >> 15);
            while (bits >> shift > 127) shift++;
            for (int n = 0; n < length; n += 2) {
                const int rounded = (x[n] + (1 << shift >> 1)) >> shift;
                small[n] = (signed char)LESSER(rounded, 127);
            }
            small[length] = (signed char)shift;
        }
    }
}

{% endif %}
