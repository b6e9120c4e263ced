"""From a camera's frame to a fitted picture, in C that every C back end shares."""
