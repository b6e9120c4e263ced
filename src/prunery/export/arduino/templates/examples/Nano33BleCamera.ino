// Classifies what an OV7670 or OV7675 sees, on a Nano 33 BLE.
// Install the library Arduino_OV767X, and wire the camera as its examples say.
#include <Arduino_OV767X.h>
#include <{{ library }}.h>

const int width = 160, height = 120;
uint8_t pixels[height][width][2];
alignas(64) uint8_t arena[{{ NAME }}_ARENA_BYTES];
bool ready;

{% include "examples/classify.ino" %}

void setup() {
  Serial.begin(115200);
  ready = Camera.begin(QQVGA, RGB565, 1);
}

void loop() {
  if (!ready) {
    Serial.println("The camera did not start. Check its wires.");
    delay(1000);
    return;
  }
  Camera.readFrame(pixels);
  classify({pixels, width, height, {{ NAME }}_RGB565, 0});
}
