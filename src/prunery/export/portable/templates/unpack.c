/* Rebuilds one step's tables from their packed form. */

static uint32_t next_number(bytes *from) {
    uint32_t value = 0;
    for (int shift = 0;; shift += 7) {
        uint32_t part = *(*from)++;
        value |= (part & 127) << shift;
        if (part < 128) return value;
    }
}

/* One column of a table, as differences from the value `lag` records back. A difference that
   comes twice running is followed by how many more times it comes. */
static void unpack_field(bytes *from, unsigned char *tables) {
    unsigned char *to = tables + next_number(from);
    uint32_t size = next_number(from), stride = next_number(from), count = next_number(from);
    uint32_t lag = next_number(from), folded = 0, repeats = 0;
    int may_repeat = 0;
    for (uint32_t n = 0; n < count; n++, to += stride) {
        uint32_t value = 0;
        if (repeats) {
            repeats--;
        } else {
            uint32_t before = folded;
            folded = next_number(from);
            may_repeat = !(may_repeat && folded == before);
            if (!may_repeat) repeats = next_number(from);
        }
        if (lag && n >= lag) {
            if (size == 1) value = *(to - lag * stride);
            else if (size == 2) COPY(&value, to - lag * stride, 2);
            else COPY(&value, to - lag * stride, 4);
        }
        value += (folded >> 1) ^ (0u - (folded & 1));
        if (size == 1) *to = (unsigned char)value;
        else if (size == 2) COPY(to, &value, 2);
        else COPY(to, &value, 4);
    }
}

static unsigned char *put_entry(unsigned char *to, int32_t offset, int32_t weight) {
    STORE(int32_t, offset, to);
    STORE(int16_t, weight, to + 4);
    return to + 6;
}

/* An int16 sum's entries, from gaps between columns and codes, a row after another. */
static void unpack_entries(bytes from, unsigned char *tables) {
    uint32_t height = next_number(&from);
    if (!height) return;
    bytes rows = tables + next_number(&from), columns = tables + next_number(&from);
    unsigned char *to = tables + next_number(&from);
    int32_t seam = (int32_t)next_number(&from);
    uint32_t group = next_number(&from), code_bytes = next_number(&from);
    uint32_t gap_bytes = next_number(&from);
    bytes codes = from + gap_bytes;
    for (; height; height--, rows += 12) {
        struct { int32_t count; int16_t factors[2], shifts[2]; } row;
        struct { int32_t offset, shift; } column = {0, 0};
        int32_t at = -1;
        uint32_t written = 0;
        COPY(&row, rows, sizeof row);
        for (; row.count; row.count--, codes += code_bytes) {
            int halvings = 0;
            if (*from == 0) halvings = from[1], from += 2;
            for (; *from == 255; from++) at += 254;
            at += *from++;
            COPY(&column, columns + 8 * at, sizeof column);
            int32_t weight = (codes[code_bytes - 1] ^ 128) - 128;
            if (code_bytes == 2) {
                weight = 256 * weight + codes[0];
            } else {
                int shift = row.shifts[at >= seam] + column.shift + halvings;
                weight *= (int32_t)2048 * row.factors[at >= seam];
                weight = ((weight >> (shift < 0 ? 0 : shift > 31 ? 31 : shift)) + 1) >> 1;
            }
            for (uint32_t part = 0; part < (uint32_t)1 << halvings; part++, written++)
                to = put_entry(to, column.offset, weight);
        }
        for (; written % group; written++) to = put_entry(to, column.offset, 0);
    }
}

KERNEL void unpack(bytes from, unsigned char *tables) {
    CLEAR(tables, next_number(&from));
    for (uint32_t fields = next_number(&from); fields; fields--) unpack_field(&from, tables);
    unpack_entries(from, tables);
}
