#pragma once
#include <stddef.h>
#include <stdint.h>

// Where QEMU loads what the cameras see.
#define SCENE ((uint8_t *)0x21000000)

struct Console {
  void begin(unsigned long) {}
  void print(const char *text);
  void print(unsigned long number);
  void println(const char *text) { print(text), print("\n"); }
};
extern Console Serial;

inline unsigned long millis() { return 0; }
inline void delay(unsigned long) {}
void setup();
void loop();
