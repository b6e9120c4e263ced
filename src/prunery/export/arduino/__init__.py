"""A C export as a library for the Arduino IDE, PlatformIO, ESP-IDF and CMake."""
