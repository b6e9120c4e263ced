// A stand-in, with only what the example calls.
#include <Arduino.h>
#include <string.h>

enum { RGB565 = 2 };
enum { QQVGA = 4 };

static struct {
  int begin(int resolution, int format, int) { return resolution == QQVGA && format == RGB565; }
  void readFrame(void *buffer) { memcpy(buffer, SCENE, 160 * 120 * 2); }
} Camera;
