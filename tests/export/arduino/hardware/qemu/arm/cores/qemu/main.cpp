#include "Arduino.h"

static void ask_host(int request, const void *argument) {
  register int r0 __asm__("r0") = request;
  register const void *r1 __asm__("r1") = argument;
  __asm__ volatile("bkpt 0xab" : "+r"(r0) : "r"(r1) : "memory");
}

Console Serial;

void Console::print(const char *text) { ask_host(4, text); }

void Console::print(unsigned long number) {
  const char digit[] = {char('0' + number % 10), 0};
  if (number > 9) print(number / 10);
  print(digit);
}

extern "C" void reset() {
  setup();
  loop();
  ask_host(0x18, (void *)0x20026);
}

__attribute__((used, section(".vectors"))) static const struct {
  uintptr_t stack;
  void (*start)();
} vectors = {0x20400000, reset};
