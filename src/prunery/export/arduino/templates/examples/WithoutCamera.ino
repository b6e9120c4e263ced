// Classifies a drawn frame, to show that the model fits the board and how long it takes there.
#include <{{ library }}.h>

const int width = 160, height = 120;
uint16_t pixels[height][width];
alignas(64) uint8_t arena[{{ NAME }}_ARENA_BYTES];

{% include "examples/classify.ino" %}

void setup() {
  Serial.begin(115200);
  // Redder to the right, and greener downwards.
  for (int y = 0; y < height; y++)
    for (int x = 0; x < width; x++) pixels[y][x] = (x / 5) << 11 | (y / 2) << 5;
}

void loop() {
  classify({pixels, width, height, {{ NAME }}_RGB565_LE, 0});
  delay(1000);
}
