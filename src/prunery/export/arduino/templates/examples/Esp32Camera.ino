// Classifies what the camera of an ESP32 board sees. Check the pins below against your board's.
#include <esp_camera.h>
#include <esp_heap_caps.h>
#include <{{ library }}.h>

void *arena;
bool ready;

{% include "examples/classify.ino" %}

void setup() {
  Serial.begin(115200);
  camera_config_t config = {};
#if CONFIG_IDF_TARGET_ESP32S3  // ESP32-S3-EYE
  config.pin_pwdn = -1, config.pin_xclk = 15, config.pin_sccb_sda = 4, config.pin_sccb_scl = 5;
  config.pin_d0 = 11, config.pin_d1 = 9, config.pin_d2 = 8, config.pin_d3 = 10;
  config.pin_d4 = 12, config.pin_d5 = 18, config.pin_d6 = 17, config.pin_d7 = 16;
  config.pin_vsync = 6, config.pin_href = 7, config.pin_pclk = 13;
#else  // AI-Thinker ESP32-CAM
  config.pin_pwdn = 32, config.pin_xclk = 0, config.pin_sccb_sda = 26, config.pin_sccb_scl = 27;
  config.pin_d0 = 5, config.pin_d1 = 18, config.pin_d2 = 19, config.pin_d3 = 21;
  config.pin_d4 = 36, config.pin_d5 = 39, config.pin_d6 = 34, config.pin_d7 = 35;
  config.pin_vsync = 25, config.pin_href = 23, config.pin_pclk = 22;
#endif
  config.pin_reset = -1;
  config.xclk_freq_hz = 20000000;
  config.pixel_format = PIXFORMAT_RGB565;
  config.frame_size = FRAMESIZE_QQVGA;  // 160x120
  config.fb_count = 1;
  config.fb_location = CAMERA_FB_IN_DRAM;
  ready = esp_camera_init(&config) == ESP_OK;
  // An ESP32 has only a part of its RAM for static arrays.
  arena = heap_caps_aligned_alloc(64, {{ NAME }}_ARENA_BYTES, MALLOC_CAP_8BIT);
}

void loop() {
  camera_fb_t *taken = ready && arena ? esp_camera_fb_get() : nullptr;
  if (!taken) {
    Serial.println(arena ? "The camera gave no frame. Check its pins." : "The model needs more RAM.");
    delay(1000);
    return;
  }
  classify({taken->buf, (int)taken->width, (int)taken->height, {{ NAME }}_RGB565, 0});
  esp_camera_fb_return(taken);
}
