{% include "prelude.c" %}

/* model.mjs inflates the stored tables into here, and calls `start`. */
static unsigned char stored_tables[{{ stored_bytes }}] ALIGNED;
static unsigned char memory[{{ arena_bytes }}] ALIGNED;
{% if unpacking %}
static unsigned char tables[{{ tables_bytes }}] ALIGNED;

{% include "unpack.c" %}
{% else %}
#define tables stored_tables
{% endif %}

#define EXPORTED(name) __attribute__((export_name(#name))) name
void *EXPORTED(stored)(void) { return stored_tables; }
void *EXPORTED(input)(void) { return memory + {{ input.start }}; }
void *EXPORTED(output)(void) { return memory + {{ output.start }}; }

void EXPORTED(start)(void) {
{% for source, place in unpacking %}
    unpack(stored_tables + {{ source }}, tables + {{ place }});
{% endfor %}
}

static void run_steps(unsigned char *, bytes);
void EXPORTED(run)(void) { run_steps(memory, tables); }

#undef tables
{{ code }}
