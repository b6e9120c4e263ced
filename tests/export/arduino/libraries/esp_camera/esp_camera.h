// A stand-in, with only what the example calls.
#include <Arduino.h>

enum { ESP_OK };
enum pixformat_t { PIXFORMAT_RGB565 = 1 };
enum framesize_t { FRAMESIZE_QQVGA = 1 };
enum camera_fb_location_t { CAMERA_FB_IN_DRAM = 1 };

struct camera_config_t {
  int pin_pwdn, pin_reset, pin_xclk, pin_sccb_sda, pin_sccb_scl, pin_vsync, pin_href, pin_pclk;
  int pin_d0, pin_d1, pin_d2, pin_d3, pin_d4, pin_d5, pin_d6, pin_d7, xclk_freq_hz;
  pixformat_t pixel_format;
  framesize_t frame_size;
  size_t fb_count;
  camera_fb_location_t fb_location;
};

struct camera_fb_t {
  uint8_t *buf;
  size_t width, height;
};

inline int esp_camera_init(const camera_config_t *config) {
  return config->pixel_format != PIXFORMAT_RGB565 || config->frame_size != FRAMESIZE_QQVGA;
}

inline camera_fb_t *esp_camera_fb_get() {
  static camera_fb_t frame;
  return &(frame = {SCENE, 160, 120});
}

inline void esp_camera_fb_return(camera_fb_t *) {}
