{% if not fuses %}
/* A fused multiply-add would round differently from other processors. */
#if defined(__clang__)
#pragma STDC FP_CONTRACT OFF
#elif defined(__GNUC__)
#pragma GCC optimize("fp-contract=off")
#endif

{% endif %}
#include <stddef.h>
#include <stdint.h>
{% if hosted %}
#include <math.h>
#include <string.h>
{% else %}
#define logf __builtin_logf
{% endif %}

{% include "instructions.c" %}
